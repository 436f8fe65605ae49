"""The subcommands that run a model."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import opreg
from opreg.cli.arguments import (
    users_code,
)
from opreg.cli.model_inputs import load_model
from opreg.cli.options import (
    Config,
    Imports,
    Inputs,
    Json,
    Model,
    session,
)
from opreg.cli.output import progress_bar, show
from opreg.tools.profiling.rows import Grouping
from opreg.tools.tuning.tune import HEADER

RunOn = Annotated[str | None, typer.Option(help="Run it on this backend.")]


def coverage(
    model: Model,
    backend: Annotated[str, typer.Option(help="The backend that is to run it.")],
    inputs: Inputs = None,
    config: Config = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Rank the kernels that a backend lacks for a model, and print their signatures."""
    function, tensors = load_model(model, inputs)
    with users_code(model):
        found = session.registry.coverage(function, *tensors, backend=backend)
    show(as_json, asdict(found) | {"in_torch": [each._asdict() for each in found.in_torch]}, found)
    raise typer.Exit(not found.is_complete)


def profile(
    model: Model,
    inputs: Inputs = None,
    backend: RunOn = None,
    by: Annotated[Grouping, typer.Option(help="What to sum the time by.")] = "kernel",
    save: Annotated[Path | None, typer.Option(help="Also write a report, as HTML.")] = None,
    config: Config = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Show where a model spends its time, and how near its kernels are to the machine's limits."""
    if save and save.suffix not in (".html", ".htm"):
        raise opreg.InvalidArgumentError(f"expected a report's name to end in .html, got {save}")
    function, tensors = load_model(model, inputs)
    with users_code(model), _using(backend):
        found = session.registry.profile(function, *tensors)
    times = {"time": found.time, "unprofiled_time": found.unprofiled_time}
    show(as_json, times | {"steps": list(map(asdict, found.steps))}, found.text(by))
    if save:
        found.save(save)


def tune(
    model: Model,
    save: Annotated[Path, typer.Option(help="Where to write the winners.")],
    inputs: Inputs = None,
    backend: RunOn = None,
    widen: Annotated[
        float, typer.Option(min=1, max=1024, help="Also cover sizes within this factor.")
    ] = 1,
    config: Config = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Find the fastest kernel for every call that a model makes, and save the winners."""
    save.parent.resolve(strict=True)  # before the long part
    if save.exists() and not HEADER.encode().startswith(save.read_bytes()[: len(HEADER)]):
        raise opreg.InvalidArgumentError(
            f"{save} was not written by tune; remove it or name another"
        )
    function, tensors = load_model(model, inputs)
    with progress_bar() as bar, users_code(model), _using(backend):
        task = bar.add_task("running the model", total=None)
        tuning = session.registry.tune(
            function, *tensors, progress=lambda call: bar.update(task, description=call)
        )
    tuning = tuning.widened(widen)
    tuning.save(save)
    times = {"untuned_time": tuning.untuned_time, "tuned_time": tuning.tuned_time}
    show(as_json, tuning.overlay | times, f"{tuning}\nSaved. Use it with OPREG_CONFIG={save}")


def _using(backend: str | None) -> AbstractContextManager[None]:
    return session.registry.use(backend) if backend else nullcontext()
