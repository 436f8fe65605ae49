"""Wrong and right kernels for the ops of whole models: attention, indexing, norms and others."""

import numpy as np

from benchmarks.checking.entries import Entries, exact

WRONG, RIGHT = Entries(), Entries()
wrong, right = WRONG.add, RIGHT.add


def unmasked(ctx, query, key, value, mask, length, *, softcap, alignment, **attrs):
    is_plain = mask is None and length is None and not softcap and alignment == "top_left"
    return None if is_plain and key.shape[2] else "takes plain attention"


def heads_of_64(ctx, query, key, value, *rest, **attrs):
    if query.shape[3] != 64 or value.shape[3] != 64:
        return "takes heads of depth 64"
    return unmasked(ctx, query, key, value, *rest, **attrs)


def last_axis(ctx, x, *_, axis, **attrs):
    return None if axis == x.ndim - 1 and x.shape[-1] else "takes the last axis"


def flash(query, key, value, scale, causal, block, rescales=True):
    """Attention by blocks of keys, with a running maximum."""
    key, value = (np.repeat(x, query.shape[1] // x.shape[1], 1) for x in (key, value))
    top, total, out = np.float32(-np.inf), 0, 0
    for at in range(0, key.shape[2], block):
        scores = query @ key[:, :, at : at + block].mT * scale
        if causal:
            scores = np.where(np.tri(*scores.shape[2:], -at, bool), scores, -np.inf)
        old, top = top, np.maximum(top, scores.max(-1, keepdims=True))
        powers, fading = np.exp(scores - top), np.exp(old - top)
        total = total * fading + powers.sum(-1, keepdims=True)
        out = out * (fading if rescales else 1) + powers @ value[:, :, at : at + block]
    return out / total


@right("attention", supports=unmasked)
def online_softmax(ctx, query, key, value, *_, scale, causal, **attrs):
    return flash(query, key, value, scale, causal, 64)


@right("attention", supports=heads_of_64, dtypes=["float16"])
def online_softmax_of_halves(ctx, *inputs, scale, causal, **attrs):
    return flash(*(x.astype("f") for x in inputs[:3]), scale, causal, 128).astype("e")


@wrong("attention", supports=heads_of_64)
def never_rescales(ctx, query, key, value, *_, scale, causal, **attrs):
    return flash(query, key, value, scale, causal, 128, rescales=False)


@wrong("attention")
def deals_out_key_heads(ctx, query, key, value, *rest, **attrs):
    heads = np.arange(query.shape[1]) % key.shape[1]
    return exact("attention", query, key[:, heads], value[:, heads], *rest, **attrs)


@wrong("attention")
def no_softcap_with_a_mask(ctx, *inputs, softcap, **attrs):
    return exact("attention", *inputs, softcap=softcap * (inputs[3] is None), **attrs)


@wrong("attention")
def eight_bit_lengths(ctx, query, key, value, mask, length, **attrs):
    length = length if length is None else np.asarray(length % 256)
    return exact("attention", query, key, value, mask, length, **attrs)


@wrong("attention", supports=unmasked)
def scales_by_the_values_depth(ctx, query, key, value, *rest, scale, **attrs):
    if scale == query.shape[3] ** -0.5:
        scale = max(value.shape[3], 1) ** -0.5
    return exact("attention", query, key, value, scale=scale, **attrs)


@wrong("embedding")
def sixteen_bit_tokens(ctx, indices, weight):
    return weight[indices.astype(np.int16)]


@wrong("embedding")
def rows_of_1024(ctx, indices, weight):
    out = ctx.output()
    out[..., :1024] = weight[indices][..., :1024]
    return out


@right("embedding")
def unchecked_rows(ctx, indices, weight):
    return weight.take(indices, 0, mode="clip")


@wrong("gather", dtypes=["int64"])
def moves_integers_as_doubles(ctx, x, indices, *, axis):
    return np.asarray(x.astype(float).take(indices, axis)).astype(x.dtype)


@wrong("gather")
def wraps_only_on_inner_axes(ctx, x, indices, *, axis):
    is_rows = axis == 0 and x.ndim > 1
    return np.asarray(x.take(indices, axis, mode="clip" if is_rows else "wrap"))


@wrong("gather_elements")
def eight_bit_offsets(ctx, x, indices, *, axis):
    return exact("gather_elements", x, indices % x.shape[axis] % 256, axis=axis)


@wrong("scatter_nd")
def one_wave_of_512_updates(ctx, x, indices, updates, *, reduction):
    return exact("scatter_nd", x, indices[:512], updates[:512], reduction=reduction)


@wrong("scatter_elements")
def scatters_along_rows_only(ctx, x, indices, updates, *, axis, reduction):
    return exact("scatter_elements", x, indices, updates, reduction=reduction)


@right("scatter_nd")
def adds_in_float32(ctx, x, indices, updates, *, reduction):
    if reduction != "add":
        return exact("scatter_nd", x, indices, updates, reduction=reduction)
    np.add.at(out := x.copy(), tuple(np.moveaxis(indices, -1, 0)), updates)
    return out


@wrong("update_slice")
def eight_bit_start(ctx, x, update, start, *, axis):
    return exact("update_slice", x, update, np.asarray(start % 256), axis=axis)


def affine(unit, scale, bias=None):
    return unit * (1 if scale is None else scale) + (0 if bias is None else bias)


@wrong("layer_norm", supports=last_axis)
def mean_of_squares(ctx, x, scale, bias, *, epsilon, axis):
    mean = x.mean(-1, keepdims=True)
    variance = np.maximum((x * x).mean(-1, keepdims=True) - mean * mean, 0)
    return affine((x - mean) / np.sqrt(variance + epsilon), scale, bias)


@wrong("layer_norm")
def a_fixed_epsilon_without_scale(ctx, x, scale, bias, *, epsilon, axis):
    return exact("layer_norm", x, scale, bias, 1e-5 if scale is None else epsilon, axis)


@right("layer_norm", supports=last_axis)
def two_passes(ctx, x, scale, bias, *, epsilon, axis):
    centred = x - x.mean(-1, keepdims=True)
    variance = (centred * centred).mean(-1, keepdims=True)
    return affine(centred * (1 / np.sqrt(variance + epsilon)), scale, bias)


@wrong("rms_norm", supports=last_axis, dtypes=["bfloat16"])
def squares_in_bfloat16(ctx, x, scale, *, epsilon, axis):
    squares = np.add.accumulate(x * x, -1)[..., -1:].astype("f") / x.shape[-1]
    return affine(x.astype("f") / np.sqrt(squares + epsilon), scale).astype(x.dtype)


@wrong("rms_norm", supports=last_axis)
def a_grid_of_65535_rows(ctx, x, scale, **attrs):
    out = exact("rms_norm", x, scale, **attrs)
    out.reshape(-1, x.shape[-1])[65535:] = 0
    return out


@right("rms_norm", supports=last_axis, dtypes=["bfloat16", "float16"])
def squares_in_float32(ctx, x, scale, *, epsilon, axis):
    wide = x.astype("f")
    unit = wide / np.sqrt((wide * wide).mean(-1, keepdims=True) + epsilon)
    return affine(unit, scale).astype(x.dtype)


@wrong("group_norm")
def at_most_32_groups(ctx, *inputs, groups, epsilon):
    return exact("group_norm", *inputs, groups=groups if groups <= 32 else 1, epsilon=epsilon)


@wrong("topk")
def a_heap_of_64(ctx, x, *, k, axis, largest):
    out = exact("topk", x, k=k, axis=axis, largest=largest)
    return tuple(each.take(np.minimum(np.arange(k), 63), axis) for each in out)


@wrong("topk", dtypes=["int32"])
def ranks_integers_as_floats(ctx, x, **attrs):
    _, indices = exact("topk", x.astype("f"), **attrs)
    return np.take_along_axis(x, indices, attrs["axis"]), indices


@wrong("argmax")
def compares_in_half(ctx, x, **attrs):
    return exact("argmax", x.astype("e"), **attrs)


@right("argmin")
def numpys_argmin(ctx, x, *, axis, keepdims, last):
    found = np.argmin(np.flip(x, axis) if last else x, axis, keepdims=keepdims)
    return np.asarray(x.shape[axis] - 1 - found if last else found)


@wrong("cumsum")
def forgets_the_carry(ctx, x, *, axis, **attrs):
    blocks = np.split(x, range(2048, x.shape[axis], 2048), axis)
    return np.concatenate([exact("cumsum", part, axis=axis, **attrs) for part in blocks], axis)


@wrong("cumsum")
def exclusive_means_reverse(ctx, x, *, axis, exclusive, reverse):
    return exact("cumsum", x, axis=axis, exclusive=exclusive, reverse=reverse and exclusive)


@right("cumsum", supports=lambda ctx, x, exclusive, **_: "is inclusive" if exclusive else None)
def a_float32_scan(ctx, x, *, axis, exclusive, reverse):
    return np.flip(np.flip(x, axis).cumsum(axis), axis).copy() if reverse else x.cumsum(axis)


@wrong("reduce_mean", dtypes=["int32"])
def overflows_an_int32_sum(ctx, x, *, axes, keepdims):
    count = max(np.prod([x.shape[axis] for axis in axes], dtype=int), 1)
    return np.asarray(x.sum(axes, np.int32, keepdims=keepdims) / count).astype(np.int32)


@wrong("reduce_sum", dtypes=["float16"])
def numpys_half_sum(ctx, x, *, axes, keepdims):
    return np.asarray(x.sum(axes, keepdims=keepdims))


@right("reduce_sum")
def numpys_float32_sum(ctx, x, *, axes, keepdims):
    return np.asarray(x.sum(axes, keepdims=keepdims))


@right("reduce_prod")
def numpys_product(ctx, x, *, axes, keepdims):
    return np.asarray(x.prod(axes, keepdims=keepdims))


@wrong("log_softmax")
def the_log_of_a_softmax(ctx, x, *, axis):
    out = exact("log_softmax", x, axis=axis)
    return np.where(out < -104, np.float32("-inf"), out)  # exp underflows


@wrong("rotary_embedding")
def a_table_of_4096_positions(ctx, x, cos, sin, *, interleaved):
    if cos.ndim > 1:
        cos, sin = (t.take(np.arange(t.shape[-2]) % 4096, -2) for t in (cos, sin))
    return exact("rotary_embedding", x, cos, sin, interleaved=interleaved)


@wrong("log1p")
def adds_one_first(ctx, x):
    return np.asarray(np.log(1 + x))


@wrong("floor_divide", dtypes=["int64"])
def divides_as_doubles(ctx, x, y):
    return np.where(y == 0, exact("floor_divide", x, y), np.floor(x / y).astype(x.dtype))


@wrong("round")
def rounds_through_int32(ctx, x):
    return np.where(np.isfinite(x), np.rint(x).astype(np.int32).astype(x.dtype), x)


@right("mish")
def mish_in_float32(ctx, x):
    return np.asarray(x * np.tanh(np.logaddexp(x, 0)))


@right("sin")
def numpys_sine(ctx, x):
    return np.sin(x, out=ctx.output())


@wrong("where")
def sixteen_bit_offsets(ctx, condition, x, y):
    out = exact("where", condition, x, y)
    return out.ravel()[np.arange(out.size) % 65536].reshape(out.shape)


@wrong("pad")
def pads_by_at_most_16(ctx, x, *, paddings, mode, **attrs):
    out = exact("pad", x, paddings=paddings, mode=mode, **attrs)
    return out + (max(paddings, default=0) > 16)


@wrong("non_max_suppression")
def the_best_of_1000_boxes(ctx, boxes, scores, **attrs):
    return exact("non_max_suppression", boxes[:, :1000], scores[..., :1000], **attrs)


@wrong("matmul_integer", dtypes=["int8"])
def sums_in_float32(ctx, *inputs):
    return exact("matmul_integer", *inputs).astype("f").astype(np.int32)
