"""The built-in entries of the table.

Their parameters have torch's names and ATen's order. A call that fits no entry is expanded into
ATen calls, so only common spellings are listed. Every result is held to the shape and dtype that
torch would give, so a lowering checks only what could differ in value.
"""

from opreg.torch.lowerings import (  # noqa: F401  (they fill the table)
    elementwise,
    factories,
    images,
    indexing,
    layers,
    reductions,
    shapes,
)
