"""Kernels that call the oneDNN library."""

from dataclasses import dataclass
from typing import Literal

from opreg import Backend


@dataclass(frozen=True)
class OneDnnOptions:
    layout: Literal["auto", "NHWC", "nChw8c", "nChw16c"] = "auto"


class OneDnnBackend(Backend):
    options = OneDnnOptions
