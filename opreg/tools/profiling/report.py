"""A profile as one HTML page."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from importlib.resources import files
from io import BytesIO
from itertools import accumulate, cycle

import numpy as np
from jinja2 import Template
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator

from opreg.tables import duration
from opreg.tools.profiling.peaks import Peak
from opreg.tools.profiling.picture import Picture, lanes
from opreg.tools.profiling.rows import Row, compared, summed, tabulated
from opreg.tools.tuning.sweeps import Sweep, draw, literal

_PALETTE = ("#0072b2", "#009e73", "#7b52ab", "#56b4e9", "#cc79a7", "#6b6b6b")
_MOVES = {"conversion": "#e69f00", "transfer": "#d55e00"}
_MOST_PICTURES = 16  # a loop that generates text has a shape for each token


def page(
    summary: Sequence[str],
    steps: Sequence[Row],
    peaks: dict[tuple[str, str], Peak],
    pictures: Sequence[Picture],
    baseline: Sequence[Row] | None,
    sweeps: Mapping[str, Sweep],
) -> str:
    colours = _colours(steps)
    figures = {"Timeline": _timeline(steps, colours)}
    if products := [row for row in summed(steps, "call") if row.flops]:
        figures["Roofline"] = _roofline(products, peaks)
    figures |= {f"Sweep of {title}": _curves(sweep) for title, sweep in sweeps.items()}
    tables = {"Beside the baseline": compared(baseline, steps)} if baseline else {}
    groupings = ["op", "kernel", "call", *["layer"] * any(step.layer for step in steps)]
    tables |= {f"By {by}": tabulated(steps, by) for by in groupings}
    template = Template((files(__package__) / "report.html").read_text("utf-8"), autoescape=True)
    images = {title: _encoded(figure) for title, figure in figures.items()}
    graphs = [(boxes, lanes(boxes)) for boxes in pictures[:_MOST_PICTURES] if boxes]
    parts = {"summary": summary, "images": images, "tables": tables, "graphs": graphs}
    return template.render(parts, colours=colours, duration=duration)


def _colours(steps: Sequence[Row]) -> dict[str, str]:
    """By backend, and by kind for what is no kernel."""
    backends = dict.fromkeys(step.backend for step in steps if step.backend)
    kinds = {step.kind: _MOVES[step.kind] for step in steps if step.kind in _MOVES}
    return dict(zip(backends, cycle(_PALETTE))) | kinds


def _timeline(steps: Sequence[Row], colours: dict[str, str]) -> Figure:
    """A lane for each op, and a colour for each backend."""
    ops = [row.op for row in summed(steps[:-1], "op")]
    figure = Figure(figsize=(10, 1.3 + 0.28 * len(ops)), layout="constrained")
    axes = figure.subplots()
    starts = accumulate((step.time for step in steps), initial=0.0)
    bars: dict[str, list[tuple[int, float, float]]] = {}
    for start, step in zip(starts, steps[:-1], strict=False):
        bar = ops.index(step.op), start, start + step.time
        bars.setdefault(step.backend or step.kind, []).append(bar)
    for name, each in bars.items():
        lane, begin, end = np.transpose(each)
        axes.hlines(lane, begin, end, colors=colours[name], linewidth=12, label=literal(name))
    axes.set_yticks(range(len(ops)), map(literal, ops))
    axes.set(ylim=(len(ops), -1), xlabel="time in kernels, conversions and transfers")
    axes.xaxis.set_major_formatter(EngFormatter("s"))
    if bars:
        figure.legend(loc="outside right upper")
    return figure


def _roofline(products: Sequence[Row], peaks: dict[tuple[str, str], Peak]) -> Figure:
    """A dot for each distinct call, as large as its share of the time."""
    figure = Figure(figsize=(10, 5), layout="constrained")
    axes, whole = figure.subplots(), sum(row.time for row in products)
    for label in dict.fromkeys((row.op, row.kernel) for row in products):
        dots = [
            (row.flops / row.bytes, row.flops / row.time, 15 + 600 * row.time / whole)
            for row in products
            if (row.op, row.kernel) == label
        ]
        axes.scatter(*np.transpose(dots), alpha=0.7, label=literal(": ".join(label)))
    intensities = [row.flops / row.bytes for row in products]
    span = np.geomspace(min(1, *intensities) / 2, max(100, *intensities) * 2, 200)
    for key, peak in peaks.items():
        if all(peak):
            roof = np.minimum(peak.flops, peak.bytes * span)
            axes.plot(span, roof, "--", label=literal(f"limit of {' in '.join(key)}"))
    axes.set(xscale="log", yscale="log", xlabel="FLOP per byte")
    axes.yaxis.set_major_formatter(EngFormatter("FLOP/s"))
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_minor_formatter("")
    axes.legend(loc="lower right")
    return figure


def _curves(sweep: Sweep) -> Figure:
    figure = Figure(figsize=(10, 5), layout="constrained")
    draw(sweep, figure.subplots())
    figure.legend(loc="outside right upper")
    return figure


def _encoded(figure: Figure) -> str:
    figure.savefig(svg := BytesIO(), format="svg")
    return b64encode(svg.getvalue()).decode()
