"""Other people's protocols and formats, held to their own specifications."""

from itertools import product

import numpy as np
import pytest

import opreg
from opreg import layouts
from opreg.config.yaml_file import read_yaml

IMAGE = np.arange(24, dtype=np.float32).reshape(1, 3, 2, 4)
NOT_SHARED = [
    opreg.tensor(IMAGE, layout="NHWC"),
    opreg.constant(IMAGE),
    opreg.tensor(IMAGE, "xpu"),
]


def test_dlpack_shares_or_copies_as_it_is_told():
    assert np.shares_memory(np.from_dlpack(opreg.tensor(IMAGE), copy=False), IMAGE)
    assert not np.shares_memory(np.from_dlpack(opreg.tensor(IMAGE), copy=True), IMAGE)
    for tensor in NOT_SHARED:
        with pytest.raises(BufferError):
            tensor.__dlpack__(copy=False)


def test_ufuncs_take_a_tensor_as_their_mask():
    x, mask = opreg.tensor([1, 2]), opreg.tensor([True, False])
    for first in (x, np.array([1, 2])):
        assert np.add(first, 1, where=mask, out=np.zeros(2, int)).tolist() == [2, 0]


def test_at_writes_in_place_or_says_that_it_cannot():
    np.add.at(x := opreg.tensor([1, 2]), opreg.tensor([0, 0]), 1)
    assert x.numpy().tolist() == [3, 2]
    for tensor in NOT_SHARED:
        with pytest.raises(opreg.InvalidArgumentError, match="a copy"):
            np.add.at(tensor, 0, 1)


def test_equal_layouts_have_equal_hashes():
    known = [layouts.PLAIN, layouts.NCHW, layouts.NHWC, opreg.tensor(IMAGE).layout]
    for a, b in product(known, [*known, "NCHW", "NHWC"]):
        assert (a == b) == (a in {b}) != (a != b)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("1.5e3", 1500.0), ("1e-5", 1e-5), ("-.5", -0.5), (".inf", np.inf), ("010", 10)],
        *[
            ("08", 8),
            ("0o10", 8),
            ("0x10", 16),
            ("1_000", 1000),
            ("1:30", "1:30"),
            ("'010'", "010"),
        ],
    ],
)
def test_numbers_are_read_as_in_yaml_1_2(tmp_path, text, value):
    (path := tmp_path / "a.yaml").write_text(f"a: {text}")
    got = read_yaml(path)[0]["a"]
    assert (got, type(got)) == (value, type(value))


def test_a_device_without_casts_never_holds_another_dtype(registry):
    class Halves(opreg.Device):
        def empty(self, shape, dtype):
            return self.copy_in(np.empty(shape, dtype))

        def copy_in(self, host):
            assert host.dtype == np.float16
            return host.copy()

        copy_out = copy_in

    there = opreg.tensor(IMAGE, Halves("halves"), "NHWC", "float16")
    np.testing.assert_array_equal(there.to("cpu", dtype="float32"), IMAGE, strict=True)
