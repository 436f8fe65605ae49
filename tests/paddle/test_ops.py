"""Each op against what three versions of Paddle computed. `record.py` has the cases."""

import zipfile
from pathlib import Path

import numpy as np
import pytest

import opreg

ARCHIVES = sorted((Path(__file__).parent / "recorded").glob("*.zip"))
FAMILIES = sorted({Path(name).parent.name for name in zipfile.ZipFile(ARCHIVES[0]).namelist()})


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.stem)
def test_the_ops_give_what_paddle_gave(archive, family, tmp_path):
    with zipfile.ZipFile(archive) as files:
        files.extractall(tmp_path, [name for name in files.namelist() if name.startswith(family)])
    model = opreg.load(tmp_path / family, backend="reference")
    with np.load(tmp_path / family / "io.npz") as arrays:
        for run in (0, 1):
            outputs = model(x=arrays[f"x{run}"], k=arrays[f"k{run}"])
            for at, (got, case) in enumerate(zip(outputs, arrays["cases"], strict=True)):
                wanted = arrays[f"out{run}_{at}"]
                np.testing.assert_allclose(got, wanted, 1e-4, 1e-5, err_msg=case, strict=True)
