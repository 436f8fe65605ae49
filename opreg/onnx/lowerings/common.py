"""What the built-in lowerings share."""

from opreg.graph.idioms import Ints


def paired(pads: Ints) -> tuple[int, ...]:
    """ONNX lists all starts and then all ends, and our ops the two of each axis together."""
    half = len(pads) // 2
    return tuple(pad for pair in zip(pads[:half], pads[half:], strict=True) for pad in pair)
