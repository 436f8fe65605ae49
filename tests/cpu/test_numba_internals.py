"""What the backend takes from inside numba."""

import re
import runpy
from pathlib import Path

import numba
import pytest

import opreg
from opreg.backends.cpu import numba_internals


def test_no_other_file_reaches_inside_numba():
    private = re.compile(r"numba\.(core|np|_[a-z])|\b_nrt\b")
    files = Path(numba_internals.__file__).parent.glob("*.py")
    assert [file.name for file in files if private.search(file.read_text())] == [
        "numba_internals.py"
    ]


def test_a_name_that_is_gone_is_named(monkeypatch):
    monkeypatch.delattr("numba.core.caching.IndexDataCacheFile")
    with pytest.raises(opreg.BackendUnavailableError, match="IndexDataCacheFile, which numba 0"):
        runpy.run_path(numba_internals.__file__)


def test_an_attribute_that_is_gone_is_named():
    dispatcher = numba.njit(lambda: None)
    del dispatcher._cache
    with pytest.raises(opreg.BackendUnavailableError, match=r"Dispatcher\._cache"):
        numba_internals.keep_on_disk(dispatcher, "name", b"")
