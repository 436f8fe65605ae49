"""Each op against what three versions of Paddle computed. `record.py` has the cases."""

import re
import zipfile
from pathlib import Path

import numpy as np
import pytest

import opreg
import opreg.paddle
from opreg.paddle.lowerings import control
from opreg.runtime.model import Model

ARCHIVES = sorted((Path(__file__).parent / "recorded").glob("*.zip"))
FAMILIES = sorted({Path(name).parent.name for name in zipfile.ZipFile(ARCHIVES[0]).namelist()})


def unpacked(archive, family, folder):
    with zipfile.ZipFile(archive) as files:
        files.extractall(folder, [name for name in files.namelist() if name.startswith(family)])
    return opreg.load(folder / family, backend="reference")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.stem)
def test_the_ops_give_what_paddle_gave(archive, family, tmp_path):
    model = unpacked(archive, family, tmp_path)
    with np.load(tmp_path / family / "io.npz") as arrays:
        for run in (0, 1):
            outputs = model(x=arrays[f"x{run}"], k=arrays[f"k{run}"])
            for at, (got, case) in enumerate(zip(outputs, arrays["cases"], strict=True)):
                wanted = arrays[f"out{run}_{at}"]
                np.testing.assert_allclose(got, wanted, 1e-4, 1e-5, err_msg=case, strict=True)


def test_a_loop_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(control, "MAX_ITERATIONS", 3)
    model = unpacked(ARCHIVES[-1], "control", tmp_path)
    with pytest.raises(opreg.InvalidArgumentError, match=r"at most 3 iterations \(in while"):
        model(np.ones((3, 4, 2, 2), np.float32), np.ones((3, 3), np.int64))


def test_a_count_of_repeats_that_overflows_is_refused(tmp_path):
    source = unpacked(ARCHIVES[-1], "indexing", tmp_path).source
    next(x for x in source.main.nodes if x.op == "repeat_interleave").attrs["repeats"] = 2**62
    model = Model(opreg.Registry().dispatcher, source, "reference")
    with pytest.raises(opreg.ModelFileError, match=r"impossible \(in repeat_interleave"):
        model(np.ones((1, 4, 6, 7), np.float32), np.ones((1, 3), np.int64))


def test_the_manual_lists_the_table():
    page = (Path(__file__).parents[2] / "docs/paddle.md").read_text()
    listed = page.partition("## Supported ops")[2].split("\n\n")[2]
    assert re.findall("`(.*?)`", listed) == opreg.paddle.supported_ops()
