"""What is computed: ops, calls of them, and the formulas of those that are elementwise."""

from opreg.op.definition import Attrs, Choice, Definition, F, Op, Sample
from opreg.op.elementwise import broadcast_shape, expression_of
from opreg.op.expression import Expr
from opreg.op.program import Program, Step, lower
from opreg.op.symbolic import erf, erfc

__all__ = [
    "Attrs",
    "Choice",
    "Definition",
    "Expr",
    "F",
    "Op",
    "Program",
    "Sample",
    "Step",
    "broadcast_shape",
    "erf",
    "erfc",
    "expression_of",
    "lower",
]
