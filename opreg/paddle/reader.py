"""From a folder or a program's file to a checked `Source`."""

from __future__ import annotations

import os
from pathlib import Path

from opreg.errors import ModelFileError
from opreg.paddle import legacy, pir
from opreg.paddle.checking import check
from opreg.paddle.parameters import read_parameters
from opreg.paddle.source import PaddleSource
from opreg.runtime.lowerings import opened

MAX_BYTES = 2**28  # of a program, which holds no weights

_DECODERS = {".json": pir.decode, ".pdmodel": legacy.decode}
_PARAMETERS = ".pdiparams"


def read(path: str | os.PathLike[str]) -> PaddleSource:
    """The reader that registry.yaml names for `.json`, `.pdmodel` and folders."""
    path = _program_in(Path(path)) if os.path.isdir(path) else Path(path)
    with opened(path) as file:
        if os.fstat(file.fileno()).st_size > MAX_BYTES:
            raise ModelFileError(f"expected a program of at most {MAX_BYTES >> 20} MiB")
        program = _DECODERS.get(path.suffix.lower(), legacy.decode)(file.read())
        check(program)
    weights = path.with_suffix(_PARAMETERS)
    stored = read_parameters(weights, program.parameters) if program.parameters else {}
    return PaddleSource(
        tuple(program.inputs.values()),
        tuple(program.outputs),
        program.main._replace(inputs=tuple(program.inputs)),
        {**program.constants, **stored},
    )


def _program_in(folder: Path) -> Path:
    """A model that is there in both formats is read from the newer."""
    stems = {
        each.stem for suffix in (_PARAMETERS, ".pdmodel") for each in folder.glob(f"*{suffix}")
    }
    stems = {stem for stem in stems if not stem.startswith(".")} or {"inference", "model"}
    files = [folder / f"{stem}{suffix}" for stem in sorted(stems) for suffix in reversed(_DECODERS)]
    programs = {file.stem: file for file in files if file.exists()}
    if len(programs) > 1:
        names = ", ".join(each.name for each in programs.values())
        raise ModelFileError(f"{folder}: it holds several models; name one of {names}")
    if not programs:
        wanted = "inference.json or a .pdmodel, beside its .pdiparams"
        raise ModelFileError(f"{folder}: expected {wanted}; for any other model, name its file")
    return programs.popitem()[1]
