"""ONNX Runtime's own ops, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest
from onnx_models import check, normal, one_node, parsed

X, OTHER, VECTOR = normal(2, 5, 32), normal(2, 5, 33)[..., 1:], normal(32)
PADDING = np.int32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
ANGLES = np.cos(normal(16, 8)), np.sin(normal(16, 8))
PROJECTION = normal(32, 96) / 6, normal(96)
PAST = normal(2, 2, 2, 3, 16)


def compare(op, inputs, outputs="y", tolerance=1e-5, **attrs):
    check(*one_node(f"com.microsoft.{op}", inputs, outputs, **attrs), tolerance=tolerance)


@pytest.mark.parametrize(
    ("op", "inputs", "attrs"),
    [
        ("Gelu", [X], {}),
        ("BiasGelu", [X, VECTOR], {}),
        ("FastGelu", [X, VECTOR], {}),
        ("QuickGelu", [X], {}),
        ("FusedMatMul", [X, OTHER], {"alpha": 0.5, "transB": 1}),
        ("FusedMatMul", [normal(5, 2, 3), X], {"transA": 1, "transBatchA": 1}),
        (
            "FusedGemm",
            [X[0], X[1]],
            {"transB": 1, "activation": "LeakyRelu", "activation_alpha": 0.3},
        ),
        (
            "FusedConv",
            [normal(1, 2, 5, 5), normal(3, 2, 3, 3), normal(3), normal(1, 3, 3, 3)],
            {"activation": "Clip", "activation_params": [-1.0, 2.0]},
        ),
        ("RotaryEmbedding", [X, np.int64([3]), *ANGLES], {}),
        (
            "RotaryEmbedding",
            [PAST[0], np.int64([[3, 1, 2], [0, 5, 7]]), *ANGLES],
            {"interleaved": 1},
        ),
        ("MultiHeadAttention", [X, OTHER, X, normal(96), PADDING], {"num_heads": 2}),
        ("MultiHeadAttention", [X, *PAST], {"num_heads": 2, "scale": 0.1}),
        ("Attention", [X, *PROJECTION, np.int32([4, 2])], {"num_heads": 2}),
        (
            "Attention",
            [X, *PROJECTION, PADDING, None, normal(1, 2, 5, 5)],
            {"num_heads": 2, "qkv_hidden_sizes": [40, 40, 16]},
        ),
    ],
)
def test_one_result(op, inputs, attrs):
    compare(op, inputs, **attrs)


def test_norms_show_their_sum():
    compare("SkipLayerNormalization", [X, OTHER, *normal(3, 32)], "y - - sum")
    compare("SkipSimplifiedLayerNormalization", [X, OTHER, VECTOR], "y - - sum", epsilon=0.1)
    tables = normal(9, 32), normal(7, 32), normal(2, 32)
    inputs = [PADDING * 4 + 1, 1 - PADDING, *tables, *normal(2, 32), PADDING]
    compare("EmbedLayerNormalization", inputs, "y lengths sum")


def test_attention_extends_its_past():
    attrs = {"num_heads": 2, "unidirectional": 1}
    compare("Attention", [X, *PROJECTION, None, PAST], "y present", **attrs)
    compare("MultiHeadAttention", [X, OTHER, X, None, None, None, *PAST], "y k v", **attrs)


@pytest.mark.parametrize("window", [-1, 2])
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(("batch", "past", "count"), [(2, 0, 5), (2, 3, 1), (1, 3, 4)])
def test_grouped_queries(batch, past, count, is_packed, window):
    new = normal(batch, count, 128)
    inputs = [new, None, None] if is_packed else np.split(new, [64, 96], -1)
    lengths = np.full(batch, past + count - 1, np.int32), np.int32(past + count)
    inputs += [*PAST[:, :batch, :, :past], *lengths, *ANGLES]
    attrs = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "local_window_size": window}
    compare("GroupQueryAttention", inputs, "y k v", **attrs)


@pytest.mark.parametrize("per", [(2,), (2, 16)])
def test_a_quantised_lstm_differs_by_the_rounding_of_states(per, rng):
    weights = [rng.integers(-40, 40, (2, depth, 16), np.int8) for depth in (32, 4)]
    quantization = rng.uniform(0.001, 0.004, per).astype("f"), np.zeros(per, np.int8)
    inputs = [X, *weights, normal(2, 32), None, None, None, None, *quantization * 2]
    compare("DynamicQuantizeLSTM", inputs, "y h c", 0.02, hidden_size=4, direction="bidirectional")


@pytest.mark.parametrize(
    ("dtype", "bits", "has_zeros"),
    [
        *((np.uint8, bits, has_zeros) for bits in (2, 4, 8) for has_zeros in (False, True)),
        (ml_dtypes.int4, 4, False),
        (ml_dtypes.int4, 4, True),
        (ml_dtypes.uint4, 4, True),
    ],
)
def test_rows_of_a_table_in_blocks(dtype, bits, has_zeros):
    def codes(count):
        width = -(-count * bits // 8) if dtype is np.uint8 else count
        return np.random.default_rng(0).integers(0, 256, (5, width)).astype(dtype)

    text = f"""g (int64[b, n] x) => (y) {{
        y = com.microsoft.GatherBlockQuantized<bits = {bits}, block_size = 16>
            (table, x, scales {", zeros" * has_zeros})
    }}"""
    zeros = {"zeros": codes(3)} if has_zeros else {}
    model = parsed(text, 21, table=codes(40), scales=normal(5, 3), **zeros)
    check(model, {"x": np.int64([[4, 0, -2]])})
