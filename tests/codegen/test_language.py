import math

import numpy as np
import pytest

from opreg import bfloat16
from opreg.codegen import INLINE, Function, generated, machine
from opreg.op import erf, erfc

SPECIAL = [0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 1e-40, 1e-310, 88.7, -100, 709.7, -740]


@generated
def mapping(code, function, source, target):
    x, out, count = code.array(source), code.array(target), code.number()
    for at, mask in code.vectors(count):
        out.store(at, function(x.load(at, mask)), mask)


def mapped(function, x, dtype=None):
    out = np.empty_like(x, dtype)
    mapping(function, x.dtype, out.dtype).prepare(INLINE, 1, 0, x.size)(x, out)
    return out


@pytest.fixture(params=["this CPU", "x86-64"])
def cpu(request, monkeypatch):
    if request.param != "this CPU":
        if not machine.has("sse2"):
            pytest.skip("needs an x86 CPU")
        monkeypatch.setattr(machine, "host", lambda: (request.param, ""))
    mapping.cache_clear()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "function",
    [np.exp, np.expm1, np.log, np.log1p, np.tanh, erf, erfc, np.sin, np.cos, np.tan, np.arctan],
)
@np.errstate(all="ignore")
def test_functions_are_right_to_a_few_units_in_the_last_place(cpu, function, dtype):
    rng = np.random.default_rng(0)
    spread = rng.standard_normal(5000) * 10 ** rng.uniform(-8, 8, 5000)
    x = np.concatenate([SPECIAL, spread, rng.uniform(-9, 9, 5000)]).astype(dtype)
    got, want = mapped(function, x), function(x.astype(np.float64)).astype(dtype)
    allowed = 4 * np.spacing(abs(want))
    if function is erfc:  # the square of its argument is rounded
        allowed = allowed * (4 + np.clip(x, 0, 30) ** 2)
    is_right = (abs(got - want) <= allowed) | (got == want) | (np.isnan(got) & np.isnan(want))
    assert is_right.all(), x[~is_right]


@pytest.mark.parametrize("half", [np.dtype(np.float16), bfloat16])
@np.errstate(all="ignore")
def test_16_bit_floats_convert_as_in_numpy(cpu, half):
    every = np.arange(2**16, dtype=np.uint16).view(half)
    wide = every.astype(np.float32)
    np.testing.assert_array_equal(mapped(np.positive, every, np.float32), wide)
    ties = (wide[:-1].astype(np.float64) + wide[1:]) / 2
    for x in (np.float32(ties), np.nextafter(np.float32(ties), 0), wide, ties * (1 + 1e-12)):
        got = mapped(np.positive, x, half)
        np.testing.assert_array_equal(got.astype(np.float32), x.astype(half).astype(np.float32))


@generated
def softmax(code, dtype):
    x, out, width = code.array(dtype), code.array(dtype), code.number()
    for row in code.tasks():
        source, target = x + row * width, out + row * width
        top, total = code.variable(code.full(-math.inf)), code.variable(code.full(0))
        for at, mask in code.vectors(width):
            top.value = np.maximum(top.value, source.load(at, mask, -math.inf))
        shift = top.value.max()
        for at, mask in code.vectors(width):
            total.value += np.exp(source.load(at, mask, -math.inf) - shift)
        scale = 1 / total.value.sum()
        for at, mask in code.vectors(width):
            target.store(at, np.exp(source.load(at, mask) - shift) * scale, mask)


@pytest.mark.parametrize("width", [1, 15, 16, 17, 100])
def test_loops_reductions_and_tails(width):
    x = np.random.default_rng(0).standard_normal((3, width), np.float32)
    out = np.full((4, width), 7, np.float32)
    softmax(x.dtype).prepare(INLINE, 3, x.size, width).bound(x, out)()
    np.testing.assert_allclose(out[:3], np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)
    assert (out[3] == 7).all()


def test_a_gather_reads_only_where_its_mask_holds():
    @generated
    def take(code):
        x, indices, out = code.array("float16"), code.array("int64"), code.array("float32")
        size, count = code.numbers(2)
        for at, mask in code.vectors(count):
            index = indices.load(at, mask)
            x.prefetch(index[0])
            out.store(at, x.gather(index, index.is_index_of(size), fill=-1), mask)

    x, out = np.arange(5, dtype=np.float16), np.empty(4, np.float32)
    take().prepare(INLINE, 1, 0, 5, 4)(x, np.array([4, -(2**40), 2, 5]), out)
    assert out.tolist() == [4, -1, 2, -1]


def test_a_launch_refuses_too_few_arrays_and_strided_ones():
    launch, x = softmax("float32").prepare(INLINE, 1, 0, 2), np.zeros(4, np.float32)
    with pytest.raises(TypeError, match="expected 2 arrays, got 1"):
        launch(x)
    with pytest.raises(ValueError, match="contiguous"):
        launch(x[::2], x)


def test_code_is_kept_on_disk_and_a_damaged_file_is_replaced(tmp_path, monkeypatch):
    def doubled():
        mapping.cache_clear()
        return mapped(lambda x: x * 2, np.arange(3)).tolist()

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert doubled() == [0, 2, 4]
    [file] = tmp_path.rglob("*.o")
    whole = file.read_bytes()
    file.write_bytes(whole[:-100])
    assert doubled() == [0, 2, 4]
    assert file.read_bytes() == whole
    monkeypatch.setattr(machine, "_compiled", None)
    assert doubled() == [0, 2, 4]


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert isinstance(mapping(lambda x: x + 1, "int8", "int8"), Function)
