"""ResNet-50 in float16 through `torch.compile` on a GPU, against inductor in a CUDA graph.

The peer is frozen, picks its convolutions by timing them, and is replayed by hand, so it pays for
no guard of dynamo's; with mode="reduce-overhead" it does, as we do. Ours is also timed in a
graph like the peer's. All copy their input in and their result out.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch._inductor.config

import opreg
from benchmarks.cuda_timing import host_timer
from benchmarks.harness import Row, interleave
from benchmarks.torch_models import ResNet, resnet50_weights

Model = Callable[[], torch.Tensor]
EAGER, INDUCTOR = "torch eager", "inductor, frozen, in a CUDA graph"
GUARDED = "inductor, frozen, reduce-overhead"
CALLS = 30


def in_a_graph(compiled: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> Model:
    own, graph = x.clone(), torch.cuda.CUDAGraph()
    compiled(own)
    with torch.cuda.graph(graph):
        out = compiled(own)

    def replay() -> torch.Tensor:
        own.copy_(x)
        graph.replay()
        return out.clone()

    return replay


def inductor_in_a_graph(model: torch.nn.Module, x: torch.Tensor) -> Model:
    with torch._inductor.config.patch(freezing=True):
        return in_a_graph(torch.compile(model, dynamic=False), x)


def inductor_with_guards(model: torch.nn.Module, x: torch.Tensor) -> Model:
    with torch._inductor.config.patch(freezing=True):
        compiled = torch.compile(model, dynamic=False, mode="reduce-overhead")
        compiled(x)
    return lambda: compiled(x).clone()


def contenders(batch: int) -> dict[str, Model]:
    """Each is warm, and its result is checked."""
    torch.backends.cudnn.benchmark = True
    form = {"dtype": torch.half, "memory_format": torch.channels_last}
    model = ResNet(resnet50_weights()).to("cuda", **form)
    x = torch.randn(batch, 3, 224, 224, device="cuda").to(**form)

    def ours(freeze: bool) -> Callable[..., torch.Tensor]:
        options = {"backend": "cuda", "freeze": freeze}
        return torch.compile(model, backend="opreg", dynamic=False, options=options)

    frozen = ours(True)
    calls = {"ours": partial(frozen, x), "unfrozen": partial(ours(False), x)}
    calls["by hand"] = in_a_graph(frozen, x)
    calls |= {INDUCTOR: inductor_in_a_graph(model, x), GUARDED: inductor_with_guards(model, x)}
    calls[EAGER] = partial(model, x)
    expected = model(x)
    for call in [*calls.values()] * 2:  # the second call is the first replay
        torch.testing.assert_close(
            call(), expected, rtol=0, atol=0.02 * float(expected.abs().max())
        )
    return calls


def race(batch: int, calls: dict[str, Model]) -> Iterator[Row]:
    times = interleave({name: host_timer(call, CALLS) for name, call in calls.items()})
    case = f"ResNet-50 float16, batch {batch}"
    yield Row(case, INDUCTOR, times["ours"], times[INDUCTOR], 1 / 1.1)
    yield Row(f"{case}, replayed by hand", INDUCTOR, times["by hand"], times[INDUCTOR], 1 / 1.1)
    for peer in (GUARDED, EAGER):
        yield Row(case, peer, times["ours"], times[peer])
    yield Row(f"{case}, without freeze", EAGER, times["unfrozen"], times[EAGER])


def measure() -> Iterator[Row]:
    with torch.no_grad(), opreg.options(fallback="error"):
        for batch in (1, 64):
            torch.compiler.reset()
            yield from race(batch, contenders(batch))
