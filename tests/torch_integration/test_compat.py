"""Private names of torch's are in one file."""

import re
from pathlib import Path

import pytest
import torch

import opreg
from opreg.torch import compat

PRIVATE = re.compile(r"\b(torch|forward_ad)(\.\w+)*(\.| import )_(?!_)|\._version\b")


@pytest.mark.parametrize("name", ["torch._no_such_module:name", "torch:_no_such_name"])
def test_a_missing_name_is_blamed_on_the_version(name):
    with pytest.raises(opreg.OpregError, match=f"{re.escape(torch.__version__)}.*{name}"):
        compat.private(name)


def test_no_other_file_of_the_front_end_uses_one():
    files = Path(compat.__file__).parent.glob("*.py")
    assert {path.name for path in files if PRIVATE.search(path.read_text())} == {"compat.py"}
