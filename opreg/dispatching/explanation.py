"""What `explain` returns."""

from itertools import islice

from opreg.dispatching.candidates import Rejection
from opreg.dispatching.selection import Fallback, Selection
from opreg.kernel.definition import Kernel
from opreg.tables import render
from opreg.tensors.conversions import Transform

_MOST_RULES = 5  # a tuning file has hundreds


class Explanation:
    """What a call would do. `kernel` is None if no kernel takes it.

    For a decomposition, `parts` explains each op that it calls.
    """

    def __init__(self, selection: Selection) -> None:
        chosen, call = selection.chosen, selection.call
        self.kernel: Kernel | None = chosen.kernel if chosen else None
        self.rejected: list[Rejection] = selection.rejected + selection.overlooked()
        self.transforms: list[Transform] = chosen.transforms if chosen else []
        self.fallback: Fallback | None = selection.fallback
        self.notes: list[str] = selection.notes + [
            f"{place} does not match: {reason}"
            for place, reason in islice(selection.rules.missed(), _MOST_RULES)
        ]
        self.parts = list(map(Explanation, selection.parts))
        inputs = ", ".join(map(str, call.present))
        self._title = f"{call.op.name}({inputs}) with backend {selection.requested}"

    def __repr__(self) -> str:
        verdicts = [(self.kernel, "chosen")] if self.kernel else []
        verdicts += [(p.kernel, f"runs its {p.kernel.op}") for p in self.parts if p.kernel]
        rows = [
            (kernel.name, kernel.backend, kernel.layout, kernel.priority, verdict)
            for kernel, verdict in (*verdicts, *self.rejected)
        ]
        lines = [self._title, render(("kernel", "backend", "layout", "priority", "verdict"), rows)]
        lines += [f"transform {step} ({step.bytes} bytes)" for step in self.transforms]
        lines += [str(self.fallback)] if self.fallback else []
        return "\n".join((*lines, *self.notes))
