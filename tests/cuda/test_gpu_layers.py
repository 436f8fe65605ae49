"""The layers of whole models on a real GPU, in sizes that share out the work in every way."""

import numpy as np
import pytest

import opreg
from opreg import ops
from opreg.ops.sampling import contested, values
from opreg.testing import assert_close
from tests.cuda.cases import Case, attention_inputs, lying

pytestmark = pytest.mark.usefixtures("device")

DTYPES = ["float16", "bfloat16", "float32"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape", [(3000, 96), (70, 197), (300, 768), (3, 8200), (2, 50257), (2, 80000)]
)
def test_rows(shape, dtype, rng):
    x = (values(rng, "f", *shape) + 5).astype(dtype)
    Case("layer_norm", (x, *values(rng, dtype, 2, shape[1]))).check()
    Case("rms_norm", (x,)).check()
    x[0, 5:], x[1, -1] = -np.inf, np.nan
    for op in ("softmax", "log_softmax"):
        Case(op, (x,)).check()
    Case("softmax", (x,), {"axis": 0}).check()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_images(layout, dtype, rng):
    for shape in ((2, 40, 150, 130), (40, 96, 7, 7), (70, 80, 30, 31)):
        x = opreg.tensor((values(rng, "f", *shape) + 9).astype(dtype), layout=layout)
        affine = values(rng, dtype, 2, shape[1])
        Case("group_norm", (x, *affine), {"groups": 4}).check()
        Case("instance_norm", (x,)).check()
        for axes in ((2, 3), (0, 2, 3), (1,), None):
            Case("reduce_mean", (x,), {"axes": axes, "keepdims": True}).check()
        Case("argmax", (x,), {"axis": 1}).check()
        for side, padding in ((2, 0), (3, 1)):
            window = {"kernel_size": side, "strides": 2, "paddings": padding}
            Case("pool2d", (x,), {"pooling_type": "avg", **window}).check()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 64, 23, 29), (20, 128, 55, 57), (9, 320, 45, 47)])
def test_slabs_that_take_a_cluster(shape, dtype, rng):
    x = opreg.tensor((values(rng, "f", *shape) + 9).astype(dtype), layout="NHWC")
    Case("group_norm", (x, *values(rng, dtype, 2, shape[1])), {"groups": 32}, "slabs").check()
    x = x.to("cuda")
    first = ops.group_norm(x, groups=32)
    differences = (ops.not_equal(ops.group_norm(x, groups=32), first) for _ in range(300))
    assert not any(ops.reduce_sum(ops.cast(each, "int32")).numpy() for each in differences)


@pytest.mark.parametrize("dtype", DTYPES)
def test_long_lines(dtype, rng):
    x = values(rng, dtype, 2, 150_001)
    for op in ("reduce_sum", "reduce_max"):
        Case(op, (x,), {"axes": 1}).check()
    Case("cumsum", (x,)).check()
    for each in (x, contested(rng, dtype, *x.shape)):
        Case("argmax", (each,)).check()
        Case("topk", (each,), {"k": 50}).check()


ATTENTION = {  # heads, key heads, queries, keys and depth; the mask's dtype; attributes
    "vision": ((3, 3, 197, 197, 64), None, {}),
    "padded": ((4, 4, 128, 128, 32), bool, {}),
    "biased": ((2, 2, 136, 200, 40), "own", {"scale": 0.3}),
    "prompt": ((4, 2, 300, 300, 128), None, {"causal": True}),
    "continued": ((2, 1, 70, 333, 80), None, {"causal": True, "alignment": "bottom_right"}),
    "deep": ((2, 1, 50, 90, 256), np.float32, {"softcap": 3.0}),
    "decoding": ((8, 2, 1, 3000, 128), bool, {}),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ATTENTION)
def test_attention(name, dtype, either_library, rng):
    sizes, kind, attrs = ATTENTION[name]
    inputs, mask = attention_inputs(rng, dtype, *sizes, batch=2), None
    if kind:
        mask = rng.random((2, 1, *sizes[2:4])) < 0.7
        mask[1, 0, 0] = False
        terms = np.where(mask, rng.random(mask.shape), -np.inf)
        mask = mask if kind is bool else terms.astype(dtype if kind == "own" else kind)
    case = Case("attention", (*inputs, mask), attrs)
    case.check()
    got, (want,) = ops.attention(*case.inputs, **attrs), case.run("reference")
    assert dtype == "float32" or sizes[2] == 1 or got.layout == inputs[0].layout
    # Weights that are rounded to the dtype are each off by half a unit, and they add up to 1.
    unit = {"float16": 2**-10, "bfloat16": 2**-7, "float32": 1e-5}[dtype]
    slack = unit / 2 * float(np.abs(inputs[2].numpy()).max())
    np.testing.assert_allclose(*(each.numpy().astype("f") for each in (got, want)), unit, slack)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)])
@pytest.mark.parametrize(("heads", "positions"), [(2, 197), (4, 128), (2, 3)])
def test_packed_attention(heads, positions, order, dtype, either_library, rng):
    x = lying(rng.standard_normal((2, 6, positions, 64)).astype(dtype), *order)
    Case("packed_attention", (x,), {"heads": heads}).check()


@pytest.mark.parametrize("queries", [1, 20])
def test_a_cache_may_hold_anything_past_its_length(queries, rng):
    query, key, value = (
        x.numpy().copy() for x in attention_inputs(rng, "e", 4, 2, queries, 900, 64, 3)
    )
    lengths = np.array([0, 65, 811])
    for at, length in enumerate(lengths):
        key[at, :, length:] = value[at, :, length:] = np.nan
    attrs = {"causal": True, "alignment": "bottom_right"}
    Case("attention", (query, key, value, None, lengths), attrs).check()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("sizes", [(1, 72, 40), (700, 200, 1096), (4100, 72, 520), (17000, 40, 64)])
def test_products_take_a_transposed_factor_as_it_lies(sizes, dtype, either_library, rng):
    x, weight = values(rng, dtype, *sizes[:2]), lying(values(rng, dtype, *sizes[1:]), 1, 0)
    Case("linear", (x, weight, values(rng, dtype, sizes[2]))).check()
    Case("matmul", (lying(x, 1, 0), weight)).check()


@pytest.mark.parametrize("dtype", ["int8", "float16", "float64"])
def test_large_copies_in_narrow_words(dtype, rng):
    x = values(rng, dtype, 9001, 117)
    Case("split", (x,), {"sections": (58, 59), "axis": 1}).check()
    Case("concat", ([x[:, : 2 * at + 2] for at in range(19)],), {"axis": 1}).check()
    Case("slice", (x,), {"starts": (1, 116), "stops": (9000, 1), "steps": (1, -1)}).check()


@pytest.mark.parametrize("seed", range(24))
def test_our_tiles_of_every_shape(seed):
    """Few rows and many, depths in words and in vectors, and columns that fill no tile."""
    rng, dtype = np.random.default_rng(seed), DTYPES[seed % 2]
    side, window = (3, 7, 14, 33, 110, 61)[seed % 6], 1 + seed // 12 * 2
    inputs, outputs = (
        int(rng.choice(each)) for each in ([3, 58, 116, 24, 200, 328], [9, 24, 58, 96, 144, 260])
    )
    x, filter = values(rng, dtype, 2, inputs, side, side), (outputs, inputs, window, window)
    addends = values(rng, "f", outputs), values(rng, dtype, 2, outputs, side, side)
    attrs = {"paddings": window // 2, "activation": "swish"}
    Case("fused_conv2d", (x, values(rng, dtype, *filter), *addends), attrs, "implicit_gemm").check()


@pytest.mark.parametrize("index", [-9, 8, 2**40])
def test_an_index_out_of_range_is_an_error_that_leaves_the_gpu_usable(index, device):
    x, bad = opreg.tensor(np.ones((8, 8), "f"), device=device), np.array([1, index])
    with pytest.raises(opreg.InvalidArgumentError, match=f"from -8 to 7, got {index}$"):
        ops.gather(x, bad)
    indices, results = opreg.tensor(bad, device=device), []
    replay = device.record(lambda: results.append(ops.gather(x, indices)))
    replay()
    with pytest.raises(opreg.InvalidArgumentError, match=f"got {index}, in a graph"):
        results[0].numpy()
    assert_close(ops.gather(x, [1]), np.ones((1, 8), "f"))
