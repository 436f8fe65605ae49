"""What Paddle, and often torch, call our arguments and ops, so that an error can name ours."""

import re

_ARGUMENTS = {
    "alpha": "negative_slope",
    "attn_mask": "mask",
    "axis": "axes",
    "begin_norm_axis": "axis",
    "data_layout": "data_format",
    "dim": "axis axes",
    "ends": "stops",
    "eps": "epsilon",
    "index": "indices",
    "input": "x",
    "is_causal": "causal",
    "ksize": "kernel_size",
    "normalized_shape": "axis",
    "num_groups": "groups",
    "num_or_sections": "sections",
    "out_dtype": "dtype",
    "pad": "paddings",
    "pool_size": "kernel_size",
    "pool_type": "pooling_type",
    "repeat_times": "repeats",
    "running_mean": "mean",
    "running_var": "variance",
    "scale_factor": "scales",
    "strides": "steps",
    "weight": "filter scale",
    "x": "input",
}
_OPS = {
    "avg_pool2d": "pool2d",
    "depthwise_conv2d": "conv2d",
    "div": "divide",
    "flash_attn": "attention",
    "lookup_table": "embedding",
    "mul": "multiply",
    "scaled_dot_product_attention": "attention",
    "silu": "swish",
    "sub": "subtract",
}


def our_arguments(name: str) -> list[str]:
    return _ARGUMENTS.get(name, "").split()


def our_ops(name: str) -> list[str]:
    if name in ("elementwise_max", "elementwise_min"):
        return [f"{name[-3:]}imum"]
    bare = re.sub(r"^elementwise_|_v2$|(?<=[a-z])2$", "", name)
    return [_OPS.get(bare, bare), f"reduce_{bare}"]
