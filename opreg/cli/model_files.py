"""The subcommands that inspect, run, time and compare a model's file."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any
from zipfile import ZipFile

import numpy as np
import typer

import opreg
from opreg.cli.arguments import users_code
from opreg.cli.model_inputs import inputs_for, load_model, matched, read_arrays
from opreg.cli.options import Config, Imports, Inputs, Json, Model, session
from opreg.cli.output import finite, kernel_data, show
from opreg.devices.core import outline
from opreg.dtypes import FLOATS
from opreg.runtime.model import Port
from opreg.tables import duration, render
from opreg.tools.closeness import mismatch, relative_error
from opreg.tools.tuning.timing import best_times

File = Annotated[Path, typer.Argument(metavar="MODEL", help="An .onnx file, or a Paddle model.")]
RunOn = Annotated[str | None, typer.Option("--backend", help="Run it on this backend.")]


def inspect(
    file: File,
    inputs: Inputs = None,
    backend: RunOn = None,
    config: Config = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Show a model's inputs and outputs and, once its sizes are known, the kernels that run it."""
    model = session.registry.load(file, backend=backend)
    sides = {"inputs": model.inputs, "outputs": model.outputs}
    data: dict[str, Any] = {side: list(map(_port_data, ports)) for side, ports in sides.items()}
    rows = [(side[:-1], port) for side, ports in sides.items() for port in ports]
    text = render(("", "name, dtype and shape"), rows)
    if inputs or backend or all(port.is_fixed for port in model.inputs):
        with users_code(str(file)):
            found = model.explain(*inputs_for(model, inputs))
        data["steps"] = [
            {"op": row.op, "kernel": row.kernel and kernel_data(row.kernel), "source": row.names}
            for row in found.rows
        ]
        text += f"\n\n{found}"
    show(as_json, data, text)


def _port_data(port: Port) -> dict[str, Any]:
    return port._asdict() | {"dtype": port.dtype and port.dtype.name}


def run(
    file: File,
    inputs: Inputs = None,
    backend: RunOn = None,
    save: Annotated[Path | None, typer.Option(help="Write the outputs to this .npz.")] = None,
    expect: Annotated[Path | None, typer.Option(help="Check them against this .npz.")] = None,
    tolerance: Annotated[
        float, typer.Option(min=0, help="For --expect, as a share of an output's largest value.")
    ] = 1e-4,
    config: Config = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Run a model, and summarise its outputs."""
    if save:
        _check_target(save, [*(word.rpartition("=")[2] for word in inputs or ()), expect or ""])
    model = session.registry.load(file, backend=backend)
    arrays, wanted = (
        inputs_for(model, inputs),
        expect and matched(read_arrays(expect), model.outputs),
    )
    with users_code(str(file)):
        outputs = {
            x.name: np.asarray(y) for x, y in zip(model.outputs, model(*arrays), strict=True)
        }
    if save:
        _save(outputs, save)
    bounds = dict.fromkeys(FLOATS, (0, tolerance))
    problems = {name: mismatch(outputs[name], y, bounds) for name, y in (wanted or {}).items()}
    data, rows = [], []
    for name, array in outputs.items():
        summary, problem = _summary(array), problems.get(name)
        described = _port_data(Port(name, array.dtype, array.shape)) | {"mismatch": problem}
        data.append(described | {key: finite(value) for key, value in summary.items()})
        verdict = (problem or "as expected") if name in problems else ""
        rows.append((name, outline(array), *(f"{x:.4g}" for x in summary.values()), verdict))
    show(as_json, data, render(("output", "type", "min", "mean", "max", "check"), rows, ["check"]))
    raise typer.Exit(any(problems.values()))


def _check_target(save: Path, sources: Sequence[str | Path]) -> None:
    save.parent.resolve(strict=True)
    if save.suffix != ".npz":
        raise opreg.InvalidArgumentError(f"expected a name that ends in .npz, got {save}")
    if any(save.resolve() == Path(source).resolve() for source in sources):
        raise opreg.InvalidArgumentError(f"{save} is read by this command; name another to save to")


def _save(arrays: Mapping[str, np.ndarray], path: Path) -> None:
    """`np.savez` cannot take an array that is named "file"."""
    with ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


@np.errstate(all="ignore")
def _summary(array: np.ndarray) -> dict[str, float]:
    values = array.real.astype(np.float64) if array.size else np.array(np.nan)
    return {"min": float(values.min()), "mean": float(values.mean()), "max": float(values.max())}


def benchmark(
    file: File,
    inputs: Inputs = None,
    backends: Annotated[
        list[str] | None, typer.Option("--backend", help="Give several to time them in turn.")
    ] = None,
    config: Config = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Time a model from host arrays to host arrays: its loading, its first call, and later ones."""
    data, calls, arrays = list[dict[str, Any]](), [], None
    for backend in backends or ["auto"]:
        start = perf_counter()
        model = session.registry.load(file, backend=backend)
        load_time, arrays = perf_counter() - start, arrays or inputs_for(model, inputs)
        calls.append(partial(_on_host, model, arrays))
        start = perf_counter()
        with users_code(str(file)):
            calls[-1]()
        data.append({"backend": backend, "load": load_time, "first_call": perf_counter() - start})
    rows, first = list[tuple[str, ...]](), calls[0]()
    for found, call, time in zip(data, calls, best_times(calls, ()), strict=True):
        error = max(map(relative_error, call(), first))
        found |= {"time": time, "error": finite(error)}
        times = (duration(found[key]) for key in ("load", "first_call", "time"))
        rows.append((found["backend"], *times, f"{error:.1e}" if rows else ""))
    header = "backend", "load", "first call", "call", "differs by"
    show(as_json, data, render(header, rows, header[-1:]))


def _on_host(model: Callable[..., Any], inputs: Sequence[Any]) -> list[np.ndarray]:
    return [np.asarray(each) for each in model(*inputs)]


def compare(
    model: Model,
    backends: Annotated[
        list[str], typer.Option("--backend", help="Give two, or one to hold against cpu.")
    ],
    inputs: Inputs = None,
    config: Config = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Run each op of a model on two backends, and name the first at which they diverge."""
    pair = (
        backends if len(backends) > 1 else ["reference" if "cpu" in backends else "cpu", *backends]
    )
    function, tensors = load_model(model, inputs)
    with users_code(model):
        found = session.registry.compare(function, *tensors, backends=pair)
    first = found.first_divergence
    calls = [
        vars(call) | {"inputs": list(map(outline, call.inputs)), "error": finite(call.error)}
        for call in found.calls
    ]
    data = {"backends": pair, "calls": calls, "first_divergence": first and first.index}
    show(as_json, data | {"skipped": [each._asdict() for each in found.skipped]}, found)
    raise typer.Exit(any(call.verdict == "fault" for call in found.calls))
