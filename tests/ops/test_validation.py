"""Each shape rule refuses what its op does not define, for every backend at once."""

import inspect

import numpy as np
import pytest

import opreg
from opreg import ops


def ones(*shape, dtype="f"):
    return np.ones(shape, dtype)


X, FILTER, INDEX = ones(1, 4, 6, 6), ones(4, 4, 3, 3), ones(1, 4, 6, 6, dtype="i")

INVALID = [
    ("conv2d", (X[0], FILTER), {}),
    ("conv2d", (X, None), {}),
    ("conv2d", (ones(1, 4, 0, 6), FILTER), {"paddings": 3}),
    ("conv2d", (X, ones(4, 3, 3, 3)), {}),
    ("conv2d", (X, ones(3, 2, 3, 3)), {"groups": 2}),
    ("conv2d", (X, FILTER), {"groups": 0}),
    ("conv2d", (X, FILTER), {"strides": (1, 1, 1)}),
    ("conv2d", (X, FILTER), {"strides": 1.5}),
    ("conv2d", (X, FILTER), {"paddings": -1}),
    ("conv2d", (X, FILTER), {"padding_algorithm": "FULL"}),
    ("conv2d", (X, FILTER), {"data_format": "CHWN"}),
    ("conv2d", (X, ones(4, 4, 7, 3)), {"strides": 2}),
    ("fused_conv2d", (X, FILTER, ones(3)), {}),
    ("fused_conv2d", (X, FILTER, None, X), {}),
    ("fused_conv2d", (X, FILTER), {"activation": "softmax"}),
    ("conv2d_transpose", (X, FILTER), {"paddings": 4}),
    ("conv2d_transpose", (X, FILTER), {"strides": 2, "output_padding": 2}),
    ("conv2d_transpose", (X, FILTER), {"strides": 2, "output_size": 12}),
    ("conv2d_transpose", (X, FILTER), {"strides": 2, "output_size": 14, "output_padding": 1}),
    ("conv2d_transpose", (X, FILTER), {"mkldnn_data_type": "int8"}),
    ("max_pool2d_v2", (X, 2), {"adaptive": True}),
    ("max_pool2d_v2", (X, 2), {"paddings": 2}),
    ("max_pool2d_v2_grad", (X, X, INDEX, X, 2), {}),
    ("max_pool2d_v2_grad", (X, X, INDEX * 36, X, 1), {}),
    ("pool2d", (X, 0), {}),
    ("pool2d", (X, 1), {"strides": 4, "ceil_mode": True}),
    ("pool2d", (X, 2), {"pooling_type": "min"}),
    ("top_pool", (X[0],), {}),
    ("left_pool_grad", (X, -INDEX, X), {}),
    ("im2col", (X, 3), {}),
    ("im2col", (X[0], 3), {"col_format": "FCO"}),
    ("col2im", (ones(1, 2, 2, 3, 3), 5), {}),
    ("fold", (ones(1, 5, 9), 4, 2), {}),
    ("fold", (ones(1, 4, 8), 4, 2), {}),
    ("batch_norm", (X, ones(3), ones(3)), {}),
    ("batch_norm", (ones(4), ones(4), ones(4)), {}),
    ("matmul", (ones(2, 3), ones(2, 3)), {}),
    ("matmul", (ones(2, 3, 3), ones(3, 3, 3)), {}),
    ("linear", (ones(3), ones(3, 2), ones(3)), {}),
    ("softmax", (X,), {"axis": 4}),
    ("leaky_relu", (X, "steep"), {}),
    ("add", (ones(2), ones(3)), {}),
    ("concat", ([],), {}),
    ("concat", ([X, None],), {}),
    ("concat", ([X, X[0]],), {}),
    ("reshape", (X, (5, -1)), {}),
    ("reshape", (X, (-1, -1)), {}),
    ("transpose", (X, (0, 1, 1, 2)), {}),
    ("cast", (X, "float33"), {}),
    ("nearest_interp", (X, 0), {}),
]

NO_KERNEL = [
    ("conv2d", (X, FILTER.astype("d")), {}),
    ("conv2d", (X.astype("i"), FILTER.astype("i")), {}),
    ("conv2d_transpose", (X.astype("d"), FILTER.astype("d")), {"mkldnn_data_type": "bfloat16"}),
    ("max_pool2d_v2", (X.astype("d"), 2), {}),
    ("top_pool_grad", (X, INDEX.astype("l"), X), {}),
    ("divide", (INDEX, INDEX), {}),
]


@pytest.mark.parametrize(("op", "inputs", "attrs"), INVALID)
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_invalid_calls(op, inputs, attrs, backend):
    with pytest.raises(opreg.InvalidArgumentError, match=r"expected|unknown"):
        opreg.dispatch(op, *inputs, **attrs, backend=backend)


@pytest.mark.parametrize(("op", "inputs", "attrs"), NO_KERNEL)
def test_dtypes_without_a_kernel(op, inputs, attrs):
    with pytest.raises(NotImplementedError):
        opreg.dispatch(op, *inputs, **attrs)


@pytest.mark.parametrize("name", ops.__all__)
def test_an_op_is_documented_typed_and_normalised_for_good(name, rng):
    function = getattr(ops, name)
    signature = inspect.signature(function)
    assert function.__doc__
    assert signature.return_annotation is not signature.empty

    def renormalise(op, inputs, attrs, backend, kernel):
        call = opreg._default.dispatcher.select(op, inputs, attrs, "reference", None).call
        again = op.normalize(*op.regroup(call.inputs), **call.attrs) if op.normalize else {}
        assert call.attrs | again == call.attrs

    dtypes = function.op.dtypes
    for sample in function.op.samples(rng, np.dtype("f" if "float32" in dtypes else dtypes[0])):
        function.op.bind(renormalise)(*sample.inputs, **sample.attrs)
