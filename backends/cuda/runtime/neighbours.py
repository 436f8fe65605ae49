"""Where torch and CuPy queue their work, which the exchange protocols do not tell."""

import sys


def current_streams(index: int) -> list[int]:
    """The handles of this thread's current streams on a GPU, in the libraries that are in use."""
    handles = []
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        handles.append(torch.cuda.current_stream(index).cuda_stream)
    if cupy := sys.modules.get("cupy"):
        handles.append(cupy.cuda.get_current_stream(index).ptr)
    return handles


def capture_stream() -> int:
    """The stream on which `torch.cuda.graph` records unless it is given one, or 0."""
    torch = sys.modules.get("torch")
    stream = torch and torch.cuda.graph.default_capture_stream
    return stream.cuda_stream if stream else 0
