"""Nodes with random attributes, in every opset, against ONNX Runtime."""

import os

import numpy as np
import pytest
from onnx_models import assert_same, normal, one_node, session
from onnxruntime.capi import onnxruntime_pybind11_state as refusals

from opreg.onnx import Backend

ROUNDS = int(os.environ.get("OPREG_FUZZ_ROUNDS", "12"))
REFUSALS = refusals.Fail, refusals.InvalidArgument, refusals.InvalidGraph, refusals.NotImplemented


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.opset, self.rank = self.number(7, 22), self.number(1, 2)
        self.x = normal(2, 4, *self.numbers(5, 9))

    def number(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def numbers(self, low, high, count=None):
        return [self.number(low, high) for _ in range(count or self.rank)]

    def one_of(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def since(self, opset, **attrs):
        return attrs if self.opset >= opset else {}

    def window(self, kernel):
        pads = {"pads": [self.number(0, size - 1) for size in kernel * 2]}
        auto = {"auto_pad": self.one_of("VALID", "SAME_UPPER", "SAME_LOWER")}
        strides = [self.number(1, size) for size in kernel]
        return {"kernel_shape": kernel, "strides": strides} | self.one_of(pads, pads, auto)

    def moved(self, opset, op, **attrs):
        """Attributes that became inputs in `opset`."""
        inputs = [np.float32(v) if type(v) is float else np.int64(v) for v in attrs.values()]
        return (op, [self.x], attrs) if self.opset < opset else (op, [self.x, *inputs], {})


def convolution(draw):
    op, group = draw.one_of("Conv", "ConvTranspose"), draw.one_of(1, 2, 4)
    attrs = draw.window(kernel := draw.numbers(1, 3)) | {"group": group}
    if "pads" in attrs:
        attrs["dilations"] = draw.numbers(1, 2)
        if op == "ConvTranspose":
            attrs["output_padding"] = [draw.number(0, step - 1) for step in attrs["strides"]]
    return op, [draw.x, normal(4, 4 // group, *kernel), draw.one_of(None, normal(4))], attrs


def pool(draw):
    attrs = draw.window(draw.numbers(1, 3))
    if "pads" in attrs:
        attrs |= draw.since(10, ceil_mode=draw.number(0, 1))
    if draw.number(0, 1):
        return "AveragePool", [draw.x], attrs | {"count_include_pad": draw.number(0, 1)}
    return "MaxPool", [draw.x], attrs


def lp_pool(draw):
    attrs = draw.window(draw.numbers(1, 3))
    if "pads" in attrs:
        attrs |= draw.since(18, ceil_mode=draw.number(0, 1), dilations=draw.numbers(1, 2))
    op, attrs = draw.one_of(*[("LpPool", attrs)] * 3, ("GlobalLpPool", {}))
    return op, [draw.x], attrs | {"p": draw.number(1, 3)}


def columns(draw):
    draw.opset, image, block = 18, np.int64(draw.numbers(5, 9)), np.int64(draw.numbers(1, 3))
    pads, strides = draw.numbers(0, 2, 2 * draw.rank), draw.numbers(1, 3)
    dilations = draw.numbers(1, draw.rank)  # ONNX Runtime is wrong for a single dilated axis
    room = image + np.reshape(pads, (2, -1)).sum(0) - (block - 1) * dilations - 1
    x = normal(2, 3 * block.prod(), np.prod(room // strides + 1))
    return "Col2Im", [x, image, block], {"pads": pads, "strides": strides, "dilations": dilations}


def simple_recurrence(draw):
    direction = draw.one_of("forward", "reverse", "bidirectional")
    ways = 1 + (direction == "bidirectional")
    optional = normal(ways, 6), np.int32([5, 2]), normal(ways, 2, 3)
    inputs = [normal(5, 2, 4), normal(ways, 3, 4), normal(ways, 3, 3)]
    attrs = {"direction": direction, "hidden_size": 3}
    attrs |= draw.one_of({}, {"activations": ["Relu"] * ways}, {"activations": ["Sigmoid"] * ways})
    attrs |= draw.one_of({}, {"clip": 0.5}, {"clip": 2.0})
    return "RNN", inputs + [draw.one_of(None, x) for x in optional], attrs | {"outputs": "y last"}


def integer_volume(draw):
    draw.opset, draw.rank = 13, 3
    x, filter = (draw.rng.integers(0, 256, (2, n, *[k] * 3), np.uint8) for n, k in ((4, 5), (2, 2)))
    zeros = draw.one_of([], [np.uint8(7)], [np.uint8(131), np.uint8(90)])
    return "ConvInteger", [x, filter, *zeros], draw.window([2, 2, 2]) | {"group": 2}


def resize(draw):
    draw.rank, draw.x = 2, normal(2, 4, *draw.numbers(5, 9, 2))
    scales = np.float32([1, 1, *(draw.one_of(0.5, 0.75, 1, 1.5, 2) for _ in range(draw.rank))])
    mode = draw.one_of("nearest", "linear")
    if draw.opset < 9:
        return "Upsample", [draw.x], {"mode": mode, "scales": np.ceil(scales).tolist()}
    if draw.opset < 11:
        op, scales = ("Resize", scales) if draw.opset == 10 else ("Upsample", np.ceil(scales))
        return op, [draw.x, scales], {"mode": mode}
    attrs = {
        "mode": draw.one_of(mode, "cubic"),
        "nearest_mode": draw.one_of("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"),
        "coordinate_transformation_mode": draw.one_of(
            "half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"
        ),
    }
    none, sizes = np.float32([]), np.int64([2, 4, *draw.numbers(2, 16)])
    return "Resize", [draw.x, none, *draw.one_of([scales], [none, sizes])], attrs


def pad(draw):
    op, inputs, attrs = draw.moved(11, "Pad", pads=[0, 0, *draw.numbers(-1, 3)] * 2)
    return op, inputs, attrs | {"mode": draw.one_of("constant", "reflect", "edge")}


def cut(draw):
    starts, ends = (
        draw.numbers(-12, 12, 2),
        [draw.number(-12, 12), draw.one_of(2**63 - 1, -(2**63))],
    )
    steps = draw.since(10, steps=[draw.one_of(-2, -1, 1, 3), draw.one_of(1, 2)])
    return draw.moved(10, "Slice", starts=starts, ends=ends, axes=[2, 1], **steps)


def reduction(draw):
    name = draw.one_of("Sum", "Mean", "Max", "Prod", "L1", "L2", "LogSumExp", "SumSquare")
    axes = draw.one_of([0], [1, 2], [2, 0])
    op, inputs, attrs = draw.moved(13 if name == "Sum" else 18, f"Reduce{name}", axes=axes)
    return op, inputs, attrs | {"keepdims": draw.number(0, 1)}


def along_an_axis(draw):
    op = draw.one_of("Softmax", "LogSoftmax", "Hardmax", "ArgMax", "Flatten")
    return op, [draw.x], draw.one_of({}, {"axis": draw.number(0, 2)})


def moved_attributes(draw):
    unsqueeze = draw.moved(13, "Unsqueeze", axes=[3, 0])
    return draw.one_of(unsqueeze, draw.moved(11, "Clip", min=-0.5, max=1.0))


def sampling(draw):
    draw.opset, x = draw.one_of(16, 19), normal(2, 3, 6, 7)
    if draw.number(0, 1):
        attrs = {
            "align_corners": draw.number(0, 1),
            "mode": draw.one_of("bilinear", "nearest"),
            "padding_mode": draw.one_of("zeros", "border", "reflection"),
        }
        return "GridSample", [x, normal(2, 4, 5, 2)], attrs
    corners = np.sort(draw.rng.uniform(-3, 16, (5, 2, 2)).astype("f"), 1).reshape(5, 4)
    attrs = {"output_height": 2, "output_width": 3, "sampling_ratio": draw.number(0, 2)}
    return "RoiAlign", [x, corners, np.int64([1, 0, 0, 1, 1])], attrs | {"spatial_scale": 0.5}


@pytest.mark.parametrize(
    "make",
    [
        *(convolution, pool, lp_pool, columns, simple_recurrence, integer_volume, resize, pad, cut),
        *(reduction, along_an_axis, moved_attributes, sampling),
    ],
)
def test_random_nodes(make, backend):
    compared = 0
    for seed in range(ROUNDS):
        op, inputs, attrs = make(draw := Draw(seed))
        model, named = one_node(op, inputs, opset=draw.opset, **attrs)
        try:
            expected = session(model).run(None, named)
        except REFUSALS:
            continue
        try:
            assert_same(Backend.run_model(model, named, backend=backend), expected, 1e-4)
        except Exception as error:
            error.add_note(
                f"seed {seed}: {op}-{draw.opset} {attrs} of {draw.x.shape}, {inputs[1:]}"
            )
            raise
        compared += 1
    assert compared > ROUNDS / 2


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
@pytest.mark.parametrize(
    ("direction", "shift"), [("LEFT", np.left_shift), ("RIGHT", np.right_shift)]
)
def test_bits_shift_as_in_numpy(backend, dtype, direction, shift):
    limits = np.iinfo(dtype)
    x = np.array([[limits.min], [limits.min + 5], [77], [limits.max]], dtype)
    y = np.arange(-1, limits.bits + 2).astype(dtype)
    model, named = one_node("BitShift", [x, y], direction=direction)
    assert_same(Backend.run_model(model, named, backend=backend), [shift(x, y)])
