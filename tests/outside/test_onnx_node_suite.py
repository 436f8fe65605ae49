"""ONNX's own cases for single nodes. One may be refused with our error, but none may be wrong."""

import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import opreg
from opreg.onnx import Backend

# What real models are made of, with the quantised ops.
CORE_OPS = set(
    """Abs Add And ArgMax ArgMin AveragePool BatchNormalization Cast CastLike Ceil Clip Concat
    Constant ConstantOfShape Conv ConvInteger ConvTranspose Cos CumSum DepthToSpace DequantizeLinear
    Div Dropout DynamicQuantizeLinear Einsum Elu Equal Erf Exp Expand Flatten Floor GRU Gather
    GatherElements GatherND Gelu Gemm GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual
    GroupNormalization HardSigmoid HardSwish Identity If InstanceNormalization IsInf IsNaN LRN LSTM
    LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax MatMul MatMulInteger Max MaxPool
    Mean Min Mish Mod Mul Neg NonMaxSuppression NonZero Not Or PRelu Pad Pow QLinearConv
    QLinearMatMul QuantizeLinear RMSNormalization Range Reciprocal ReduceL2 ReduceMax ReduceMean
    ReduceMin ReduceProd ReduceSum Relu Reshape Resize Round ScatterElements ScatterND Selu Shape
    Sigmoid Sign Sin Size Slice Softmax Softplus SpaceToDepth Split Sqrt Squeeze Sub Sum Swish Tanh
    Tile TopK Transpose Trilu Unsqueeze Where Xor""".split()  # noqa: SIM905
)
CORE_TYPES = {onnx.helper.np_dtype_to_tensor_dtype(np.dtype(code)) for code in "?bhiqBHIQefd"}
RANDOM = "bernoulli"  # its expected values are one draw
# The rounding errors of their expected values exceed the suite's tolerance. These bound them.
NOISY = {
    "test_attention_4d_causal_fp16_expanded": 2**-11,  # rounds to float16 after every node
    "test_dft_inverse": 2e-7,  # has 1.9e-7 where the exact value is 0
    "test_dft_inverse_opset19": 2e-7,
}


def is_core(case):
    graph = case.model.graph
    types = {port.type.tensor_type.elem_type for port in (*graph.input, *graph.output)}
    return types <= CORE_TYPES and {node.op_type for node in graph.node} <= CORE_OPS


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def check(case):
    model = Backend.prepare(case.model, backend="cpu")
    for inputs, outputs in case.data_sets:
        results = model.run([*map(as_array, inputs)])
        for got, want in zip(results, map(np.asarray, map(as_array, outputs)), strict=True):
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            if want.dtype.kind in "biu":
                np.testing.assert_array_equal(got, want)
            else:
                rtol = 2**-6 if want.dtype.name == "bfloat16" else case.rtol  # as ONNX's runner
                atol = NOISY.get(case.name, case.atol)
                np.testing.assert_allclose(np.float64(got), np.float64(want), rtol, atol)


@pytest.mark.filterwarnings("ignore::opreg.FallbackWarning")
def test_the_suite():
    with warnings.catch_warnings(action="ignore"):
        cases = [x for x in collect_testcases() if RANDOM not in x.name]
    refused, wrong = {}, {}
    for case in cases:
        try:
            check(case)
        except opreg.OpregError as error:
            refused[case.name] = str(error)
        except AssertionError as error:
            wrong[case.name] = str(error)
    core = {case.name for case in cases if is_core(case)}
    passed = core - refused.keys() - wrong.keys()
    print(f"{len(passed)} of {len(core)} core cases; {len(cases) - len(refused)} of {len(cases)}")
    assert not wrong
    assert len(passed) >= 0.95 * len(core) > 1000, {x: refused[x] for x in core - passed}
