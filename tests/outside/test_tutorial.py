"""docs/bringup.md, followed as a reader would."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


class Reader:
    def __init__(self, folder):
        self.folder, self.site, self.printed = folder, folder / "site", {}

    def py(self, place, *lines):
        with open(self.folder / place.split()[-1], "a") as file:
            file.write("\n".join(("", *lines, "")))

    def diff(self, place, old, new):
        path = self.folder / place.split()[-1]
        assert old[1:] in path.read_text()
        path.write_text(path.read_text().replace(old[1:], new[1:]))

    def sh(self, *lines):
        for line in lines:
            match shlex.split(line, comments=True):
                case ["cd", folder]:
                    self.folder /= folder
                case ["pip", "install", "-e", "."]:  # but not into the tests' own environment
                    self.run("-m", "uv", "pip", "install", "--no-deps", "--target", self.site, ".")
                case ["python", *words]:
                    self.run(*words)
                case words:
                    printed = self.run("-m", *words, code=int("exits with 1" in line))
                    self.printed.setdefault(" ".join(words[:2]), []).append(printed)

    def run(self, *words, code=0):
        path = os.pathsep.join(map(str, (self.folder, self.site, ROOT)))
        environment = os.environ | {"PYTHONPATH": path, "UV_PYTHON": sys.executable}
        done = subprocess.run(
            [sys.executable, *words],
            capture_output=True,
            text=True,
            cwd=self.folder,
            env=environment,
        )
        assert done.returncode == code, f"{words}\n{done.stdout}{done.stderr}"
        return done.stdout


def test_the_tutorial(tmp_path):
    reader, page = Reader(tmp_path), (ROOT / "docs/bringup.md").read_text()
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
        getattr(reader, language)(*block.splitlines())
    printed = reader.printed

    assert "collected 4 items" in printed["pytest --opreg-effort"][0]
    lacking, complete = printed["opreg coverage"]
    assert all(f"def {op}(ctx, " in lacking for op in ("linear", "matmul", "add", "softmax"))
    assert complete.strip() == "6 of 6 calls ran on chip"
    assert "first divergence: call 1, matmul in 'head'" in printed["opreg compare"][0]
    assert "257" in printed["pytest -k"][0]
    before, after = printed["opreg profile"]
    assert "| head " in before and "rows=" not in before
    assert "matmul[rows=" in after
    assert "Roofline" in (reader.folder / "profile.html").read_text()
