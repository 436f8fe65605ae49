"""ResNet-50 in float16 on a GPU, op by op, beside torch's eager mode with channels last."""

from collections.abc import Iterator
from functools import partial

import torch

import opreg
from benchmarks.cuda_timing import host_timer
from benchmarks.harness import Row, interleave
from benchmarks.torch_models import ResNet, resnet50_weights
from examples.resnet import ResNet50

SETTINGS = {
    "": ({}, 1.5),
    ", without cuDNN": ({"backends": {"cuda": {"options": {"cudnn": False}}}}, None),
}


def measure() -> Iterator[Row]:
    weights, channels_last = resnet50_weights(), {"memory_format": torch.channels_last}
    ours = ResNet50(weights, "float16")
    theirs = ResNet(weights).to("cuda", torch.half, **channels_last)
    for batch in (1, 64):
        x = torch.randn(batch, 3, 224, 224, device="cuda").to(torch.half, **channels_last)
        for label, (options, target) in SETTINGS.items():
            with opreg.options(fallback="error", **options), torch.inference_mode():
                want, images = theirs(x), opreg.tensor(x)
                slack = 0.02 * float(want.abs().max())
                torch.testing.assert_close(
                    torch.from_dlpack(ours(images)), want, rtol=0, atol=slack
                )
                calls = {"ours": partial(ours, images), "theirs": partial(theirs, x)}
                seconds = interleave({who: host_timer(call, 10) for who, call in calls.items()})
            case = f"ResNet-50 float16, batch {batch}{label}"
            yield Row(case, "torch", seconds["ours"], seconds["theirs"], target)
