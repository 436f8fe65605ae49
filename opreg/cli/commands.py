"""The subcommands."""

import platform
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from math import inf
from pathlib import Path
from typing import Annotated

import typer

import opreg
from opreg.cli import doctor as diagnosis
from opreg.cli import model_files, models, quantizing
from opreg.cli.arguments import (
    parse_call,
    random_tensor,
    users_code,
    with_size,
)
from opreg.cli.options import (
    Backend,
    Config,
    Imports,
    Json,
    KernelName,
    Words,
    common,
    session,
)
from opreg.cli.output import kernel_data, plot_sweep, plot_timings, progress_bar, show, timing_data
from opreg.cli.scaffold import write_backend
from opreg.dispatching.backend_table import AUTO, REFERENCE
from opreg.dtypes import ALL
from opreg.registry import default_dispatcher
from opreg.tables import duration, render
from opreg.testing import Checked, Effort, check_kernel
from opreg.tools.tuning.sweeps import curves

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)


app.callback()(common)


@app.command("list")
def list_kernels(
    op: Annotated[str | None, typer.Argument()] = None,
    backend: Backend = None,
    config: Config = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Show the dtypes of each op on each backend, or every kernel of OP."""
    session.registry.dispatcher.scope().require(backend)
    kernels = session.registry.kernels(op, backend)
    if op:
        rows = [(k.name, k.backend, k.layout, " ".join(k.dtypes), k.priority) for k in kernels]
        text = render(("kernel", "backend", "layout", "dtypes", "priority"), rows)
    else:
        cells: dict[tuple[str, str], set[str]] = defaultdict(set)
        for kernel in kernels:
            cells[kernel.op, kernel.backend].update(kernel.dtypes)
        ops, backends = (sorted({cell[axis] for cell in cells}) for axis in (0, 1))
        matrix = [(name, *(_short(cells[name, each]) for each in backends)) for name in ops]
        text = render(("op", *backends), matrix)
    show(as_json, list(map(kernel_data, kernels)), text)


def _short(dtypes: set[str]) -> str:
    names = " ".join(name for name in ALL if name in dtypes)
    for long, short in (("float", "f"), ("uint", "u"), ("int", "i"), ("complex", "c")):
        names = names.replace(long, short)
    return "all" if dtypes == set(ALL) else names or "-"


@app.command()
def explain(
    op: str,
    words: Words,
    backend: Backend = None,
    kernel: KernelName = None,
    config: Config = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Say which kernel a call would run, and why no other would."""
    inputs, attrs = parse_call(session.registry.dispatcher.op(op), words, lambda spec: spec)
    with users_code("selection"):
        found = session.registry.explain(op, *inputs, **attrs, backend=backend, kernel=kernel)
    data = {
        "kernel": found.kernel and kernel_data(found.kernel),
        "rejected": [{**kernel_data(each), "reason": reason} for each, reason in found.rejected],
        "transforms": list(map(str, found.transforms)),
        "fallback": found.fallback and found.fallback._asdict(),
        "notes": found.notes,
    }
    show(as_json, data, found)
    raise typer.Exit(found.kernel is None)


@app.command()
def check(
    ops: Annotated[list[str] | None, typer.Argument(help="By default, all.")] = None,
    backend: Backend = None,
    kernel: KernelName = None,
    seed: Annotated[int, typer.Option(min=0, help="Another seed gives other samples.")] = 0,
    quick: Annotated[bool, typer.Option("--quick", help="Run only the ops' own samples.")] = False,
    config: Config = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Check kernels against their op's reference; by default, all of them."""
    session.registry.dispatcher.scope().require(backend)
    found = [each for op in ops or [""] for each in session.registry.kernels(op, backend)]
    named = [k for k in found if kernel in (None, k.name) and (backend or k.backend != REFERENCE)]
    if not named:
        raise opreg.KernelNotFoundError("no kernel matches; `opreg list OP` shows those that exist")
    reports, rows = [], []
    effort: Effort = "quick" if quick else "thorough"
    run_check = partial(check_kernel, seed=seed, effort=effort, registry=session.registry)
    with progress_bar() as bar:
        pairs: dict[tuple[str, str], set[str]] = defaultdict(set)
        for each in named:
            pairs[each.op, each.backend].add(each.name)
        task = bar.add_task("", total=len(pairs))
        for (op, name), names in pairs.items():
            bar.update(task, description=f"{op} on {name}")
            try:
                calls, failure = run_check(op, name, kernel), None
            except (AssertionError, opreg.InvalidArgumentError) as error:
                calls, failure = Checked(), str(error)
            reports.append(
                {
                    "op": op,
                    "backend": name,
                    "kernels": sorted(names),
                    "calls": calls,
                    "declined": calls.declined,
                    "never_varied": calls.never_varied,
                    "notes": calls.notes,
                    "failure": failure,
                }
            )
            verdict = "FAILED" if failure else f"passed {calls}{calls.gaps}"
            rows.append((op, name, ", ".join(sorted(names)), verdict))
            bar.advance(task)
    failures = [str(report["failure"]) for report in reports if report["failure"]]
    table = render(("op", "backend", "kernels", "result"), rows)
    show(as_json, reports, "\n\n".join((table, *failures)))
    raise typer.Exit(bool(failures))


@app.command()
def bench(
    op: str,
    words: Words,
    backend: Backend = None,
    kernel: KernelName = None,
    plot: Annotated[Path | None, typer.Option(help="Also draw a chart, as PNG or SVG.")] = None,
    config: Config = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Time every kernel that accepts a call, beside the reference."""
    inputs, attrs = parse_call(session.registry.dispatcher.op(op), words, random_tensor)
    with progress_bar() as bar, users_code(op):
        bar.add_task(f"timing {op}", total=None)
        timings = session.registry.bench(op, *inputs, **attrs, backend=backend, kernel=kernel)
    show(as_json, list(map(timing_data, timings)), timings)
    if plot:
        plot_timings(timings, " ".join((op, *words)), plot)


@app.command()
def sweep(
    op: str,
    words: Words,
    sizes: Annotated[list[int], typer.Option("--size", "-n", min=1, help="A value for N.")],
    backend: Backend = None,
    plot: Annotated[Path | None, typer.Option(help="Also draw a chart, as PNG or SVG.")] = None,
    config: Config = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Time every kernel over a range of sizes, written as N in the inputs: 1x64xNxN."""
    if all(with_size(word, 1) == word for word in words):
        raise opreg.InvalidArgumentError("expected an input with N for a size, such as 1x64xNxN")
    definition, found = session.registry.dispatcher.op(op), {}
    with progress_bar() as bar, users_code(op):
        for size in bar.track(sorted(set(sizes)), description=f"timing {op}"):
            inputs, attrs = parse_call(
                definition, [with_size(w, size) for w in words], random_tensor
            )
            found[size] = session.registry.bench(op, *inputs, **attrs, backend=backend)
    rows = [
        (name, *(duration(times.get(n, inf)) for n in found))
        for name, times in curves(found).items()
    ]
    data = [{"size": n, **timing_data(timing)} for n in found for timing in found[n]]
    show(as_json, data, render(("kernel", *(f"N={n}" for n in found)), rows))
    if plot:
        plot_sweep(found, " ".join((op, *words)), plot)


_ON_MODELS: tuple[Callable[..., None], ...] = (
    *(model_files.inspect, model_files.run, model_files.benchmark, model_files.compare),
    *(models.coverage, models.profile, models.tune, quantizing.quantize),
)
for command in _ON_MODELS:
    app.command()(command)


@app.command()
def new(
    name: Annotated[str, typer.Argument(help="The backend's name, such as npu.")],
    folder: Annotated[Path | None, typer.Argument(help="By default, opreg-NAME.")] = None,
) -> None:
    """Start a backend: a package with a device, one kernel and its tests."""
    folder = folder or Path(f"opreg-{name}")
    write_backend(name, folder, {AUTO, *session.registry.dispatcher.scope().backend_names})
    print(f"Wrote {folder}. In it, run `pip install -e .` and then `pytest`.")


@app.command()
def doctor(config: Config = None, imports: Imports = None, as_json: Json = False) -> None:
    """Say which backends work, what the others need, and what is wrong with the configuration."""
    session.registry.dispatcher.load_ops()
    scope = session.registry.dispatcher.scope()
    versions = {name: version(name) for name in ("opreg", "numpy", "numba")}
    versions["python"] = platform.python_version()
    backends = list(diagnosis.backend_reports(scope))
    problems = list(diagnosis.configuration_problems(scope))
    plugins = default_dispatcher.plugins or {}
    problems += [f"plug-in {name}: {why}" for name, why in plugins.items() if why]
    rows = [(b["name"], "yes" if b["available"] else "no", b["detail"]) for b in backends]
    lines = [
        ", ".join(f"{name} {number}" for name, number in versions.items()),
        render(("backend", "works", "details"), rows),
        *(problems or ["The configuration is sound."]),
    ]
    data = {"versions": versions, "backends": backends, "problems": problems}
    show(as_json, data, "\n".join(lines))
    raise typer.Exit(bool(problems) or any(backend["broken"] for backend in backends))
