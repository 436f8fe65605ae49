"""Swap an RMS norm of your own into a language model, check it, and time the tokens.

python examples/own_norm.py [MODEL]    # one of the hub's, or a folder; it needs transformers
"""

import sys
import time

import numba
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import opreg

NEW_TOKENS = 32


@numba.njit(fastmath={"reassoc"})
def normalise(rows, scale, epsilon, out):
    for row, result in zip(rows, out):  # noqa: B905  (numba has no `strict`)
        squares = np.float32(0)
        for value in row:
            squares += value * value
        gain = np.float32(1 / np.sqrt(squares / len(row) + epsilon))
        for at in range(len(row)):
            result[at] = row[at] * gain * scale[at]


def has_scale(ctx, x, scale, **attrs):
    return None if scale else "needs a scale"


def my_norm(ctx, x, scale, *, epsilon, axis):
    out = ctx.output()
    normalise(x.reshape(-1, scale.size), scale.ravel(), epsilon, out.reshape(-1, scale.size))
    return out


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    inputs = tokenizer("A kernel is", return_tensors="pt")
    settings = {"do_sample": False, "cache_implementation": "static", "disable_compile": True}
    settings |= {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}

    def generate():
        return tokenizer.decode(model.generate(**inputs, **settings)[0])

    def timed(label):
        generate()  # compiles
        start, text = time.perf_counter(), generate()
        print(f"{label}: {NEW_TOKENS / (time.perf_counter() - start):.1f} tokens a second")
        return text

    expected = timed("torch eager")
    model.forward = torch.compile(model.forward, backend="opreg", options={"backend": "cpu"})
    assert timed("opreg's own norm") == expected

    opreg.register_kernel("rms_norm", "cpu", dtypes=["float32"], priority=10, supports=has_scale)(
        my_norm
    )
    print("Checked:", repr(opreg.testing.check_kernel("rms_norm", "cpu", kernel="my_norm")))
    assert timed("my_norm") == expected
    with opreg.trace() as trace:
        generate()
    count = sum(call.kernel == "my_norm" for call in trace.calls)
    print(f"my_norm ran {count} times, for {expected!r}")


if __name__ == "__main__":
    main(*sys.argv[1:])
