"""What `profile` returns."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from opreg.errors import OpregError
from opreg.files import write_atomically
from opreg.tables import duration, quantity, render
from opreg.tools.profiling.peaks import Peak
from opreg.tools.profiling.picture import Picture
from opreg.tools.profiling.rows import Row, compared, summed, tabulated, total
from opreg.tools.tuning.sweeps import Sweep


class Profile:
    """`steps` are in the order they ran, and with a last one for the rest they add up to `time`."""

    def __init__(
        self,
        steps: Sequence[Row],
        time: float,
        unprofiled_time: float,
        peaks: dict[tuple[str, str], Peak],
        pictures: Sequence[Picture] = (),
    ) -> None:
        rest = time - total(steps)
        self.steps = [*steps, Row("other", "(outside kernels)", time=rest)]
        self.time, self.unprofiled_time = time, unprofiled_time
        self.peaks = peaks  # by device and dtype
        self._pictures = pictures  # one for each graph that ran

    def rows(self, by: str = "kernel") -> list[Row]:
        """The steps summed by "op", "kernel", "layer", or "call", which tells shapes apart."""
        return summed(self.steps, by)

    def table(self, by: str = "kernel") -> str:
        """`rows(by)`, as text."""
        return render(*tabulated(self.steps, by))

    def text(self, by: str = "kernel") -> str:
        """The table, with the whole time and the peaks under it."""
        return "\n".join((self.table(by), *self._summary()))

    def beside(self, baseline: Profile) -> str:
        """A table of each op's time in `baseline` and in this profile."""
        return render(*compared(baseline.steps, self.steps))

    def save(
        self,
        path: str | os.PathLike[str],
        baseline: Profile | None = None,
        sweeps: Mapping[str, Sweep] | None = None,
    ) -> None:
        """Write an HTML page that needs no other file. A sweep has a `bench` for each size."""
        try:
            from opreg.tools.profiling.report import page
        except ModuleNotFoundError as error:
            raise OpregError(f"a report needs {error.name}: install the `plot` extra") from None
        before = baseline.steps if baseline else None
        text = page(self._summary(), self.steps, self.peaks, self._pictures, before, sweeps or {})
        write_atomically(path, text.encode())

    def __repr__(self) -> str:
        return self.text()

    def _summary(self) -> list[str]:
        lines = [f"{duration(self.time)} in all; {duration(self.unprofiled_time)} unprofiled"]
        for (device, dtype), peak in self.peaks.items():
            rates = [quantity(n, u) for n, u in zip(peak, ("FLOP/s", "B/s"), strict=True) if n]
            lines.append(f"Peaks of {device} in {dtype}: {', '.join(rates) or 'unknown'}")
        return lines
