"""Greedy decoding of GPT-2 by transformers' `generate` in float32, compiled against eager.

The peer is eager torch with whichever cache suits it better. Every contender must give its tokens.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.harness import Row, interleave, timer

PROMPT, NEW_TOKENS = 16, 64
CACHES = {"static cache": "static", "growing cache": "dynamic"}


def gpt2() -> Any:
    """Its random weights are large enough that it does not repeat one token."""
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config(initializer_range=0.06)).eval()


def generating(model: Any, prompt: Any, cache: str) -> Callable[[], list[int]]:
    return lambda: model.generate(
        prompt,
        attention_mask=prompt.new_ones(prompt.shape),
        min_new_tokens=NEW_TOKENS,
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        cache_implementation=cache,
        disable_compile=True,  # transformers would bring in inductor
        pad_token_id=0,
    )[0].tolist()


def measure_on(device: str, backend: str, target: float) -> Iterator[Row]:
    import torch

    import opreg

    eager = gpt2().to(device)
    compiled = copy.copy(eager)
    compiled.forward = torch.compile(eager.forward, backend="opreg", options={"backend": backend})
    prompt = torch.randint(1000, (1, PROMPT), device=device)
    calls = {
        (model is compiled, name): generating(model, prompt, cache)
        for model in (eager, compiled)
        for name, cache in CACHES.items()
    }
    with opreg.options(fallback="error"):
        expected = calls[False, "growing cache"]()
        for contender, call in calls.items():
            assert call() == call() == expected, contender
        times = interleave({key: timer(call) for key, call in calls.items()}, rounds=5)
    theirs = min(times[False, name] for name in CACHES) / NEW_TOKENS
    for name in CACHES:
        ours = times[True, name] / NEW_TOKENS
        case = f"GPT-2, a token, {name}: {1 / ours:.0f} a second"
        yield Row(case, "torch eager", ours, theirs, target if name == "static cache" else None)


def measure() -> Iterator[Row]:
    return measure_on("cpu", "onednn", 1.5)
