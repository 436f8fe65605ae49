"""Writes recorded/*.zip: programs that use each op, and what Paddle computed for them.

Run it by the Python of an environment that has paddlepaddle: `python record.py OUT.zip`.
Paddle 3 writes inference.json, and Paddle 2 a .pdmodel. The cases of a family are the outputs of
one program, which is run at two sizes. A case that a version cannot export is left out.
"""

# ruff: noqa: E501

import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import paddle as P

F = P.nn.functional
RNG = np.random.default_rng(0)


def weight(*shape):
    values = RNG.uniform(-1, 1, shape).astype("float32")
    return P.create_parameter(shape, "float32", default_initializer=P.nn.initializer.Assign(values))


def ints(*values):
    return P.assign(np.array(values, "int64"))


def size(x, axis):
    return P.shape(x)[axis]


def written(x, index, value):
    return P.static.setitem(x + 0, index, value)


def evaluated(layer, *inputs, **named):
    layer.eval()
    return P.utils.flatten(layer(*inputs, **named))


def old(op, outputs="Out", **given):
    """An op of Paddle 2 that has no function. The names of inputs are capitalised."""
    helper = P.base.layer_helper.LayerHelper(op)
    results = {
        name: helper.create_variable_for_type_inference("float32") for name in outputs.split()
    }
    inputs = {name: given.pop(name) for name in list(given) if name[0].isupper()}
    helper.append_op(type=op, inputs=inputs, outputs=results, attrs=given)
    return list(results.values())


def quantized(x, scale, axis, bits=8, rounding=0):
    """Only for Paddle 2: the executor of Paddle 3 quantises again where it should dequantise."""
    limit = 2 ** (bits - 1)
    attrs = {"bit_length": bits, "round_type": rounding, "qmin": -limit, "qmax": limit - 1}
    for op in ("quantize_linear", "dequantize_linear"):
        (x,) = old(op, "Y", X=x, Scale=scale, ZeroPoint=scale * 0, quant_axis=axis, **attrs)
    return x


def suppressed(c, *attrs):
    corners = c.reshape([-1, 24, 4]).abs()
    boxes = P.concat([corners[..., :2], corners[..., :2] + corners[..., 2:] + 1], -1)
    scores, names = (
        c.reshape([-1, 4, 24]),
        "score_threshold nms_top_k keep_top_k nms_threshold normalized nms_eta background_label",
    )
    if P.__version__ < "3":
        return old(
            "multiclass_nms3",
            "Out Index NmsRoisNum",
            BBoxes=boxes,
            Scores=scores,
            **dict(zip(names.split(), attrs, strict=True)),
        )
    return P._C_ops.multiclass_nms3(boxes, scores, None, *attrs)


def counted(x, joined=lambda items: ()):
    def body(at, total, items):
        P.tensor.array_write(total * 2, at, items)
        return at + 1, total + x[:, 1] * at.astype("float32"), items

    start = P.full([1], 0, "int64"), x[:, 0] * 0, P.tensor.create_array("float32")
    _, total, items = P.static.nn.while_loop(
        lambda at, *_: at < size(x, 0).astype("int64") + 1, body, start
    )
    return total, P.tensor.array_read(items, ints(1)), P.tensor.array_length(items), *joined(items)


# x is float32[?, 4, ?, ?], v one row of it, c a corner of fixed size, and last has its channels last.
# k is int64[?, 3], from 0 to 3.
UNARY = (
    "abs atan ceil cos erf exp expm1 floor round sign sin square tanh trunc isinf isnan isfinite"
)
POSITIVE = "log log1p log2 log10 reciprocal rsqrt sqrt"
ACTIVATIONS = (
    "relu relu6 sigmoid silu swish mish gelu elu celu selu leaky_relu hardswish hardsigmoid hardtanh "
    "softplus softsign softshrink hardshrink tanhshrink thresholded_relu log_sigmoid softmax log_softmax"
)
FAMILIES = {
    "elementwise": [
        *(f"P.{name}(v * 3)" for name in UNARY.split()),
        *(f"P.{name}(v.abs() + 1)" for name in POSITIVE.split()),
        *(f"F.{name}(v * 4)" for name in ACTIVATIONS.split()),
        *(f"v {sign} weight(4, 1)" for sign in ["+", "-", "*", "/", "%", "<", "<=", ">", ">=", "==", "!="]),
        *(f"(k - 2) {sign} ints(2, -3, 1)" for sign in ["+", "*", "//", "%", "&", "|", "^"]),
        *(f"P.logical_{name}(v > 0, v < 1)" for name in ("and", "or", "xor")),
        "P.logical_not(v > 0), ~k, k / 2, k * 3 + 1, k**2, 2 - v, 2 / v, -v, v**3, v.abs() ** v",
        "P.maximum(v, -v * 2), P.minimum(k, k[:, :1]), P.add_n([v, v * 2, v]), P.stanh(v), P.tan(v / 4)",
        "P.scale(v, 2.0, 0.5, bias_after_scale=False), P.scale(v, v.max(), 1.0)",
        "v.clip(-0.5, 0.25), v.clip(min=0), k.clip(max=2), v.clip(v.mean(), v.max())",
        "v.astype('int32'), k.astype('bool'), v.astype('float64'), P.where(v > 0, v, v * v)",
        "P.masked_fill(v, v > 0, float('-inf'))",
        "F.gelu(v, True), F.softplus(v, 2, 1), F.glu(v, 1), F.softmax(v, 1)",
        "F.prelu(v, weight(4)), F.prelu(v, weight(1))",
        "F.dropout(v, 0.25, training=False, mode='downscale_in_infer'), P.increment(k[0, 0] + 0)",
        "P.round(v, decimals=1)",
        "P.incubate.nn.functional.swiglu(v, v * 2), P.incubate.nn.functional.swiglu(last)",
    ],
    "shapes": [
        "P.shape(x), P.numel(x), P.full([2, 9], 1.5), P.full([size(x, 0), 2], 7, 'int32')",
        "P.full([1], 2**40 + 1, 'int64'), P.full([2], float('inf')), P.full([2], v.max())",
        "P.ones_like(k), P.full_like(k, 2.5, 'float32'), P.zeros([size(x, 3)], 'bool')",
        "P.assign(np.array([[0.5, -2]], 'float32')), P.assign(np.array([True, False])), P.assign(v)",
        "P.arange(size(x, 2)), P.arange(5, 0, -2), P.arange(0, 1, 0.25, 'float32')",
        "P.linspace(-1, 1, 5), P.linspace(0, 1, size(x, 2).astype('int32')), P.eye(2, 3), P.eye(2)",
        "F.sequence_mask(k, 4), F.sequence_mask(k[:, 0] + 1, dtype='float32'), P.empty([0]), P.empty_like(k[:0])",
        "F.one_hot(k, 5), P.meshgrid(k[0], k[:, 1])",
        "x.reshape([0, 2, -1]), x.reshape([size(x, 2), -1, 2]), v.reshape(P.shape(v).flip(0))",
        "x.flatten(), x.flatten(1, 2), x.transpose([0, 3, 1, 2]), k.t()",
        "v.unsqueeze([0, -1]), v.unsqueeze([1, 1]), v[:, :1].squeeze(1), v.squeeze(1)",
        "P.concat([v, v * 2], -1), P.stack([v, v * 2], 2), P.stack([k, k], -1)",
        "P.split(v, 2, 1), P.split(v, [1, -1, 2], 1), P.split(v, 1), P.unbind(v, 1), P.unstack(k, 1)",
        "v[:, :1].expand([2, -1, 3, -1]), v[:, :1].expand(P.shape(v)), P.tile(k, [2, 1, 2])",
        "v[:, :1].expand_as(v)",
        "P.tile(k, [size(x, 2), 1]), v.flip([1, -1]), P.roll(x, [1, -2], [2, 3]), P.roll(k, 4)",
        "P.tril(v), P.triu(v, 1), F.pad(v, [0, 0, 1, 2, 0, 1], value=2.0)",
        *(f"F.pad(x, [1, 2, 0, 1], '{mode}')" for mode in ("constant", "reflect", "replicate", "circular")),
        "F.pad(x, [1, 2, 0, 1], value=3.0, data_format='NHWC')",
        "F.pixel_shuffle(x, 2), F.pixel_shuffle(last, 2, 'NHWC'), F.pixel_unshuffle(c, 2)",
        "F.channel_shuffle(x, 2), F.channel_shuffle(last, 2, 'NHWC')",
    ],
    "indexing": [
        "x[:, 1], x[-1], x[..., 1:-1], x[:, ::2, ::-1], x[:, -1, ::2], x[0, 1, 2, 3], v[:, None]",
        "x[..., : size(x, 2) - 1], x[:, size(x, 0)], P.slice(x, [3, 1], [1, -3], [99, -1])",
        "P.strided_slice(v, [1, 2], [3, 0], [-4, 9], [-1, 3]), x[:, :, 4:0:-2]",
        "written(v, (slice(None), 1), 2.5), written(k, (Ellipsis, slice(0, 3, 2)), 9)",
        "written(x, (slice(None), slice(None), -1), v * 2), written(v, (0, slice(1, 3)), v[0, 0])",
        "written(v, (Ellipsis, -1), v[:, :, 0]), written(v, (Ellipsis, slice(-2, 99)), v[:1, :, :1])",
        "written(v, v > 0, 0.5)",
        "written(v, (slice(None), ints(0, 2)), 1.5)",
        "P.index_put(v, (k[:, 0] * 0, k[:, 1]), v[:, 0], True)",
        "v[:, ints(2, 0)]",
        "v[k[:, 0] * 0, k[:, 1]]",
        "v[v > 0]",
        "F.embedding(k, weight(4, 5)), F.embedding(k, weight(4, 5), 2)",
        "P.gather(v, k[0], 1), P.gather(v, k[0, 0], 1), P.index_select(v, k[0], -1)",
        "P.gather_nd(v[0], k[:, :2]), P.index_sample(v[:, 0], k)",
        "P.take_along_axis(v[:, 0], k, 1)",
        "P.put_along_axis(v[:, 0], k[:, :1], 2.0, 1)",
        "P.put_along_axis(v[:, 0], k, v[:, 1, :3], 1, 'add')",
        "P.scatter(v[0], ints(2, 0), v[0, :2]), P.scatter(v[0], k[0], v[0, :3], False)",
        "P.scatter_nd_add(v[0], k[:, :2], v[:, 0, 0]), P.index_add(v, k[0], 1, v[:, :3])",
        "P.repeat_interleave(v, 2, 1), P.repeat_interleave(k, ints(1, 0, 2), 1)",
        "P.nonzero(v > 0), P.masked_select(v, v > 0)",
        "P.topk(v, 2), P.topk(v, 3, 1, False), P.sort(v, 1), P.argsort(v, descending=True)",
    ],
    "reductions": [
        *(f"P.{name}(v), P.{name}(v, 1), P.{name}(x, [-1, 1], keepdim=True)" for name in ["sum", "mean", "max", "min", "prod", "amax", "amin", "logsumexp"]),
        "(v > 0).sum(1), k.astype('int32').sum(), k.sum(0, 'float32'), (v > 0).any(1), (v > -9).all()",
        "v.argmax(1), v.argmin(), v.argmax(-1, True, 'int32'), v.cumsum(1), k.cumsum()",
        *(f"P.linalg.norm(v, {order}, 1)" for order in ("0", "1", "2", "3", "np.inf", "-np.inf")),
        "P.linalg.norm(v), P.linalg.norm(v, 'fro', [1, 2]), F.normalize(v), F.cosine_similarity(v, v * v)",
        "P.equal_all(k, k), P.equal_all(k, k * 2), P.equal_all(k, k[:, :1])",
        "P.var(v, 1), P.std(v, -1, False, True)",
    ],
    "layers": [
        "P.matmul(v, v, False, True), P.matmul(weight(4, 2), v, True), P.bmm(v, v.transpose([0, 2, 1]))",
        "F.linear(last, weight(4, 3), weight(3)), P.mv(v[0], v[0, 0]), P.dot(v[0], v[0])",
        "P.addmm(weight(2), v[:, :, 0], weight(4, 2), 0.5, 2.0), P.einsum('bij,bkj->bki', v, v * v)",
        "P.matmul(k, k, True)",
        *(f"F.batch_norm({t}, weight(4), weight(4) + 2, weight(4), weight(4))" for t in ("x", "v", "v[:, :, 0]", "x.unsqueeze(2)")),
        "F.batch_norm(last, weight(4), weight(4) + 2, weight(4), weight(4), data_format='NHWC')",
        "F.batch_norm(x, weight(4), weight(4) + 2, weight(4), weight(4), use_global_stats=False)",
        "F.layer_norm(last, 4, weight(4), weight(4)), F.layer_norm(last, 4)",
        "F.layer_norm(x[..., :2, :3].reshape([-1, 4, 2, 3]), [2, 3], weight(6), weight(6))",
        "evaluated(P.nn.GroupNorm(2, 4), x), evaluated(P.nn.GroupNorm(2, 4, data_format='NHWC'), last)",
        "F.instance_norm(x, weight=weight(4), bias=weight(4)), F.local_response_norm(c, 3)",
        "F.scaled_dot_product_attention(c, c * 2, c, is_causal=True, training=False)",
        "evaluated(P.nn.TransformerDecoderLayer(4, 2, 8), last[:, 0], last[:, 1])",
        "evaluated(P.nn.LSTM(4, 3, 2, 'bidirect'), last[:, 0]), evaluated(P.nn.GRU(4, 3), last[:, 0])",
        "evaluated(P.nn.GRU(4, 3, 2, 'bidirect'), last[:, 0], sequence_length=k[:, 0] + 1)",
        "evaluated(P.nn.LSTM(4, 3), last[:, 0], (weight(1, 1, 3).tile([1, size(x, 0), 1]),) * 2)",
        "evaluated(P.nn.SimpleRNN(4, 3, 2, 'bidirect'), last[:, 0])",
        "evaluated(P.nn.SimpleRNN(4, 3, activation='relu'), last[:, 0])",
    ],
    "windows": [
        "F.conv2d(x, weight(2, 2, 3, 2), weight(2), (2, 1), (1, 0, 2, 1), (1, 2), 2)",
        "F.conv2d(x, weight(4, 1, 3, 3), None, 2, 'SAME', groups=4), F.conv1d(v, weight(2, 4, 3), weight(2), 2, 1)",
        "F.conv2d(last, weight(2, 4, 3, 3), padding='VALID', data_format='NHWC')",
        "F.conv2d_transpose(x, weight(4, 1, 3, 3), weight(1), 2, 1, 1), F.conv1d_transpose(v, weight(4, 2, 3), stride=2)",
        "F.conv2d_transpose(x[:, :, :3, :3], weight(4, 1, 3, 3), stride=2, groups=4, output_size=[8, 7])",
        "F.conv3d(x.unsqueeze(1), weight(1, 1, 2, 3, 3), None, 2, 1), F.conv3d(x.unsqueeze(1), weight(1, 1, 2, 2, 3), None, 2, 'SAME')",
        "F.conv3d_transpose(x[:, None, :2, :3], weight(1, 1, 2, 3, 3), stride=(1, 2, 1), padding=1)",
        "F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, 2, ceil_mode=True), F.max_pool2d(x, 3, 2, 1, True)",
        "F.max_pool2d(x, 2, return_mask=True, ceil_mode=True)",
        "F.avg_pool2d(x, 3, 2, 'SAME'), F.avg_pool2d(x, 3, 2, 1, exclusive=False), F.avg_pool1d(v, 2)",
        "F.adaptive_avg_pool2d(x, (2, 3)), F.adaptive_max_pool2d(x, 2), F.adaptive_avg_pool1d(v, 1)",
        "F.adaptive_avg_pool2d(last, 1, 'NHWC')",
        "F.max_pool3d(x.unsqueeze(1), 2), F.avg_pool3d(x.unsqueeze(1), 3, 2, 1)",
        "F.adaptive_avg_pool3d(x.unsqueeze(1), 1), F.adaptive_avg_pool3d(x.unsqueeze(1), 3)",
        "F.unfold(c[:, :1], 3, 2, 1), F.fold(weight(1, 4, 4), [3, 3], 2)",
    ],
    "resizing": [
        *(
            f"F.interpolate(x[:1, :1], {target}, mode='{mode}', {how})"
            for target in ("[7, 4]", "[1, 1]", "[size(x, 3), 3]", "scale_factor=2", "scale_factor=[1.5, 0.7]")
            for mode, how in [
                ("nearest", ""),
                ("bilinear", ""),
                ("bilinear", "align_mode=1"),
                ("bilinear", "align_corners=True"),
                ("bicubic", ""),
                ("bicubic", "align_corners=True"),
            ]
        ),
        "F.interpolate(last[:1], [3, 4], mode='bilinear', data_format='NHWC')",
        "F.interpolate(x[:1, :1], P.shape(x)[2:].astype('int32') + 1, mode='bilinear')",
        "F.interpolate(v, [9], mode='linear', data_format='NCW')",
        "F.interpolate(x[:1, None], [3, 4, 5], mode='trilinear', data_format='NCDHW')",
        *(
            f"F.grid_sample(x, last[:, :3, :2, :2], '{mode}', '{padding}', {aligned})"
            for mode in ("bilinear", "nearest")
            for padding in ("zeros", "border", "reflection")
            for aligned in (True, False)
        ),
        *(f"F.affine_grid(c[:1, 0, :2, :3], [1, 1, 3, 4], {aligned})" for aligned in (True, False)),
    ],
    "special": [
        "suppressed(c, 0.1, 10, 7, 0.4, True, 1.0, -1)",
        "suppressed(c, 0.5, -1, -1, 0.6, False, 1.0, 1)",
        "suppressed(c, 9.0, 10, 7, 0.4, True, 1.0, -1)",
        "quantized(v, weight(1) + 2, -1), quantized(v, weight(4) + 2, 1)",
        "quantized(v, weight(1) + 2, -1, 8, 1), quantized(v, weight(4) + 2, 1, 4)",
        "P.inverse(weight(3, 3))",
        "old('dequantize_linear', 'Y', X=(weight(2, 3) * 127).round(), Scale=weight(2) + 2, ZeroPoint=weight(2) * 0, quant_axis=0)",
        "old('fake_quantize_dequantize_abs_max', 'Out OutScale', X=v)[0]",
        "old('fake_channel_wise_quantize_dequantize_abs_max', 'Out OutScale', X=weight(3, 4), quant_axis=1)[0]",
        "old('fake_quantize_dequantize_moving_average_abs_max', 'Out OutScale', X=v, InScale=weight(1) + 2, is_test=True)[0]",
        "old('moving_average_abs_max_scale', 'Out OutScale', X=v, is_test=True)[0]",
        "old('elementwise_add', X=x, Y=weight(4), axis=1), old('elementwise_div', X=weight(4), Y=c, axis=1)",
        "old('mul', X=c, Y=weight(24, 2), x_num_col_dims=2), old('matmul', X=v, Y=v, transpose_Y=True, alpha=0.5)",
        "old('flatten2', 'Out XShape', X=c, axis=2)[0], old('mean', X=v), old('norm', 'Out Norm', X=v, axis=1)[0]",
        "old('lookup_table', Ids=k.unsqueeze(-1), W=weight(4, 2))",
        "old('affine_channel', X=x, Scale=weight(4), Bias=weight(4), data_layout='NCHW')",
        "old('expand', X=k, expand_times=[2, 1]), old('shuffle_channel', X=x, group=2)",
        "old('fill_constant_batch_size_like', Input=x, shape=[-1, 2], value=3.0, dtype=5)",
        *(
            f"old('{mode}_interp', X=x[:1, :1], scale=1.5, interp_method='{mode}', align_corners={aligned})"
            for mode in ("nearest", "bilinear")
            for aligned in (True, False)
        ),
    ],
    "control": [
        "P.static.nn.cond(size(x, 0) > 1, lambda: (v + 1, k), lambda: (v * 2, k * 2))",
        "P.static.nn.cond(v[0, 0, 0] > 0, lambda: v + 1, lambda: v * 2)",
        "counted(v)",
        "counted(v, lambda items: (P.concat(items, 0), P.stack(items, 1)))",
    ],
}  # fmt: skip


def feeds(batch, height, width):
    rng = np.random.default_rng(batch)
    x = rng.standard_normal((batch, 4, height, width), "float32")
    return {"x": x, "k": rng.integers(0, 4, (batch, 3))}


def record(cases, folder):
    """Saves the program, and runs what was saved."""
    program, startup = P.static.Program(), P.static.Program()
    executor, prefix = P.static.Executor(P.CPUPlace()), f"{folder}/inference"
    with P.static.program_guard(program, startup), P.utils.unique_name.guard():
        x, k = P.static.data("x", [-1, 4, -1, -1]), P.static.data("k", [-1, 3], "int64")
        names = globals() | {"x": x, "k": k, "v": x[:, :, 0], "last": x.transpose([0, 2, 3, 1])}
        names["c"] = x[:, :, :4, :6].reshape([-1, 4, 4, 6])
        cases = [*cases, "x[0, 0, 0], k"]  # an input that nothing reads would be dropped
        results = [(case, y) for case in cases for y in P.utils.flatten(eval(case, names))]
        outputs = [P.assign(y) for _, y in results]
        executor.run(startup)
        P.static.save_inference_model(prefix, [x, k], outputs, executor, program=program)
    saved, _, outputs = P.static.load_inference_model(prefix, executor)
    arrays = {"cases": np.array([case for case, _ in results])}
    for at, feed in enumerate([feeds(1, 6, 7), feeds(2, 5, 6)]):
        arrays |= {f"{name}{at}": value for name, value in feed.items()}
        arrays |= {f"out{at}_{n}": y for n, y in enumerate(executor.run(saved, feed, outputs))}
    np.savez(f"{folder}/io.npz", **arrays)


def works(case):
    try:
        with tempfile.TemporaryDirectory() as folder:
            record([case], folder)
    except NameError:
        raise
    except Exception as error:
        print(f"left out: {case}: {str(error).strip().splitlines()[-1]}")
        return False
    return True


if __name__ == "__main__":
    P.enable_static()
    P.seed(0)
    archive = zipfile.ZipFile(sys.argv[1], "w", zipfile.ZIP_LZMA)
    with archive, tempfile.TemporaryDirectory() as root:
        for family, cases in FAMILIES.items():
            record(list(filter(works, cases)), f"{root}/{family}")
        for path in sorted(Path(root).glob("*/*")):
            if path.suffix != ".info":
                archive.write(path, path.relative_to(root))
