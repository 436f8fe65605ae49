"""How Paddle 2's ops are written in Paddle 3."""

from collections.abc import Mapping
from typing import NamedTuple


class Form(NamedTuple):
    """`inputs` and `outputs` have a word for each, in order. A word names a slot, with "*" for a
    list. It may name several, and attributes, between "|": the first that the op has is taken.
    """

    op: str
    inputs: str = "X"
    outputs: str = "Out"
    renames: Mapping[str, str] = {}
    added: Mapping[str, object] = {}  # attributes for what Paddle 3 does otherwise


RENAMES = {"data_layout": "data_format", "keep_dim": "keepdim"}  # in any op
DTYPE_ATTRIBUTES = ("dtype", "out_dtype")

# Before Paddle had tensors of rank 0, these gave one element where they now give a scalar.
ONCE_OF_RANK_1 = frozenset({
    "all", "any", "argmax", "argmin", "dot", "logsumexp", "matmul", "max", "mean", "min", "numel",
    "p_norm", "prod", "slice", "squeeze", "strided_slice", "sum",
})  # fmt: skip

_SHAPE = "ShapeTensor|ShapeTensorList*|shape"
_BOUNDS = "Input StartsTensor|StartsTensorList*|starts EndsTensor|EndsTensorList*|ends"
_NORM = "X Scale Bias"
_RESIZE = "X OutSize SizeTensor* Scale"
_TRANSPOSED = "Input Filter output_size Bias"
_BINARY = {
    "add": "add",
    "div": "divide",
    "floordiv": "floor_divide",
    "max": "maximum",
    "min": "minimum",
    "mod": "remainder",
    "mul": "multiply",
    "pow": "elementwise_pow",
    "sub": "subtract",
}

# An op that is not listed keeps its name, and has its slots in alphabetical order.
FORMS = {
    **{f"elementwise_{old}": Form(new, "X Y") for old, new in _BINARY.items()},
    **{
        f"reduce_{name}": Form(name, "X dim", renames={"out_dtype": "dtype"})
        for name in ("all", "any", "amax", "amin", "max", "mean", "min", "prod", "sum")
    },
    **{
        f"{mode}_interp{version}": Form(f"{mode}_interp", _RESIZE, renames={"scale": scale})
        for mode in ("nearest", "linear", "bilinear", "trilinear", "bicubic")
        for version, scale in (("", "old_scale"), ("_v2", "scale"))
    },
    **{
        name: Form(name, "Input Filter", "Output")
        for name in ("conv2d", "conv3d", "depthwise_conv2d")
    },
    **{
        name: Form(name, _TRANSPOSED, "Output")
        for name in ("conv2d_transpose", "conv3d_transpose", "depthwise_conv2d_transpose")
    },
    **{name: Form(name, _NORM, "Y") for name in ("group_norm", "instance_norm", "layer_norm")},
    **{
        name: Form(name, "X Scale ZeroPoint InAccum InState", "Y")
        for name in ("dequantize_linear", "quantize_linear")
    },
    **{
        name: Form(name, "X InScale InAccum InState")
        for name in (
            "fake_quantize_dequantize_moving_average_abs_max",
            "moving_average_abs_max_scale",
        )
    },
    "addmm": Form("addmm", "Input X Y", renames={"Alpha": "alpha", "Beta": "beta"}),
    "affine_channel": Form("affine_channel", _NORM),
    "affine_grid": Form("affine_grid", "Theta OutputShape|output_shape", "Output"),
    "arg_max": Form("argmax", "X axis"),
    "arg_min": Form("argmin", "X axis"),
    "argsort": Form("argsort", "X", "Out Indices"),
    "batch_norm": Form("batch_norm", "X Mean Variance Scale Bias", "Y"),
    "brelu": Form("hardtanh"),
    "broadcast_tensors": Form("broadcast_tensors", "X*", "Out*"),
    "cast": Form("cast", renames={"out_dtype": "dtype"}),
    "clip": Form("clip", "X Min|min Max|max"),
    "concat": Form("concat", "X* AxisTensor|axis"),
    "cumsum": Form("cumsum", "X axis"),
    "dropout": Form("dropout", "X Seed dropout_prob", renames={"dropout_implementation": "mode"}),
    "einsum": Form("einsum", "Operands*"),
    "empty": Form("empty", _SHAPE),
    "expand": Form("tile", "X ExpandTimes|expand_times_tensor*|expand_times"),
    "expand_as_v2": Form("expand_as", "X Y"),
    "expand_v2": Form("expand", "X Shape|expand_shapes_tensor*|shape"),
    "eye": Form("eye", "num_rows num_columns"),
    "fill_any_like": Form("full_like", "X value"),
    "fill_constant": Form("full_with_tensor", f"ValueTensor|value {_SHAPE}"),
    "fill_constant_batch_size_like": Form("full_batch_size_like", "Input"),
    "fill_zeros_like": Form("full_like"),
    "flatten": Form("flatten2"),
    "flatten2": Form("flatten2"),
    "flatten_contiguous_range": Form("flatten"),
    "fold": Form("fold", "X", "Y"),
    "frobenius_norm": Form("frobenius_norm", "X dim"),
    "gather": Form("gather", "X Index Axis|axis"),
    "gather_nd": Form("gather_nd", "X Index"),
    "grid_sampler": Form("grid_sample", "X Grid", "Output"),
    "hard_shrink": Form("hardshrink"),
    "hard_sigmoid": Form("hardsigmoid"),
    "hard_swish": Form("hardswish"),
    "increment": Form("increment", renames={"step": "value"}),
    "index_add": Form("index_add", "X Index AddValue"),
    "index_put": Form("index_put", "x indices* value", "out"),
    "index_sample": Form("index_sample", "X Index"),
    "index_select": Form("index_select", "X Index", renames={"dim": "axis"}),
    "isfinite_v2": Form("isfinite"),
    "isinf_v2": Form("isinf"),
    "isnan_v2": Form("isnan"),
    "leaky_relu": Form("leaky_relu", renames={"alpha": "negative_slope"}),
    "linspace": Form("linspace", "Start Stop Num"),
    "lod_array_length": Form("array_length"),
    "lookup_table": Form("embedding", "Ids W", added={"drops_last_axis": True}),
    "lookup_table_v2": Form("embedding", "Ids W"),
    "masked_select": Form("masked_select", "X Mask", "Y"),
    "matmul": Form(
        "matmul", "X Y", renames={"transpose_X": "transpose_x", "transpose_Y": "transpose_y"}
    ),
    "matmul_v2": Form(
        "matmul", "X Y", renames={"trans_x": "transpose_x", "trans_y": "transpose_y"}
    ),
    "max_pool2d_with_index": Form("max_pool2d_with_index", "X ksize", "Out Mask"),
    "mean": Form("mean_all"),
    "meshgrid": Form("meshgrid", "X*", "Out*"),
    "multiclass_nms3": Form("multiclass_nms3", "BBoxes Scores RoisNum", "Out Index NmsRoisNum"),
    "mv": Form("mv", "X Vec"),
    "norm": Form("norm"),
    "one_hot_v2": Form("one_hot", "X depth_tensor|depth"),
    "pad": Form("pad", "X pad_value"),
    "pad3d": Form("pad3d", "X Paddings|paddings", renames={"value": "pad_value"}),
    "pool2d": Form("pool2d", "X ksize"),
    "pool3d": Form("pool3d", "X ksize"),
    "pow": Form("pow", "X FactorTensor|factor"),
    "prelu": Form("prelu", "X Alpha"),
    "put_along_axis": Form(
        "put_along_axis",
        "Input Index Value",
        "Result",
        {"Axis": "axis", "Reduce": "reduce", "Include_self": "include_self"},
    ),
    "range": Form("arange", "Start End Step"),
    "read_from_array": Form("array_read", "X I"),
    "repeat_interleave": Form(
        "repeat_interleave", "X RepeatsTensor|Repeats", renames={"dim": "axis"}
    ),
    "reshape2": Form("reshape", "X ShapeTensor*|Shape|shape"),
    "reverse": Form("flip"),
    "rnn": Form("rnn", "Input PreState* WeightList* SequenceLength", "Out DropoutState State*"),
    "roll": Form("roll", "X ShiftsTensor|shifts"),
    "scale": Form("scale", "X ScaleTensor|scale BiasTensor|bias"),
    "scatter": Form("scatter", "X Ids Updates"),
    "scatter_nd_add": Form("scatter_nd_add", "X Index Updates"),
    "select_input": Form("select_input", "Mask X*"),
    "sequence_mask": Form("sequence_mask", "X MaxLenTensor|maxlen", "Y"),
    "set_value": Form(
        "set_value_with_tensor",
        "Input ValueTensor StartsTensorList*|starts EndsTensorList*|ends StepsTensorList*|steps",
    ),
    "shuffle_channel": Form("channel_shuffle", renames={"group": "groups"}),
    "size": Form("numel", "Input"),
    "slice": Form("slice", _BOUNDS),
    "softshrink": Form("softshrink", renames={"lambda": "threshold"}),
    "split": Form("split", "X SectionsTensorList*|sections AxisTensor|axis", "Out*"),
    "squeeze2": Form("squeeze", "X axes"),
    "stack": Form("stack", "X*", "Y"),
    "strided_slice": Form(
        "strided_slice",
        f"{_BOUNDS} StridesTensor|StridesTensorList*|strides",
        added={"minus_one_is_before": True},
    ),
    "sum": Form("add_n", "X*"),
    "sync_batch_norm": Form("batch_norm", "X Mean Variance Scale Bias", "Y"),
    "take_along_axis": Form("take_along_axis", "Input Index", "Result", {"Axis": "axis"}),
    "tensor_array_to_tensor": Form("array_to_tensor"),
    "tile": Form("tile", "X RepeatTimes|repeat_times_tensor*|repeat_times"),
    "top_k": Form("topk", "X K|k", "Out Indices"),
    "top_k_v2": Form("topk", "X K|k", "Out Indices"),
    "transpose2": Form("transpose", renames={"axis": "perm"}),
    "unbind": Form("unbind", "X", "Out*"),
    "unfold": Form("unfold", "X", "Y"),
    "unsqueeze2": Form("unsqueeze", "X AxesTensor|AxesTensorList*|axes"),
    "unstack": Form("unstack", "X", "Y*"),
    "where_index": Form("nonzero", "Condition"),
    "write_to_array": Form("array_write", "Out X I"),
}
