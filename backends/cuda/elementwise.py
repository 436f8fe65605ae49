"""Every elementwise op, and any expression of them, in one pass over memory."""

from collections.abc import Sequence
from math import prod
from typing import Any

from opreg import Context, Spec, ops
from opreg.backends.cuda.epilogues import Ending, prepare_ending
from opreg.backends.cuda.language import VECTOR_BYTES, Fixed, Formula, inline
from opreg.backends.cuda.launching import Run, kernel, narrowed, prepare, runner, runner_of_present
from opreg.op import Expr, Op, Program, expression_of, lower

# From this size on, vectors are worth a second launch for the elements that are left over.
FEWEST_IN_TWO_LAUNCHES = 1 << 18


@inline
def _each_vector(item: int, ending: Ending, finish: Formula, first: int, lanes: int) -> None:
    finish(None, first + item * lanes, True, ending)


def prepare_pass(
    ctx: Context, program: Program, sources: Sequence[Spec], *, addends: int = 1
) -> Run:
    """A launch on `(*sources, out)`, where input 0 of `program` is the sum of the first `addends`.

    A source that lies as the output does may be the output.
    """
    (out,) = ctx.outputs
    size = prod(out.physical_shape)

    def part(first: int, end: int, lanes: int) -> Run:
        ending = prepare_ending(program, sources, out, lanes, addends=addends, has_sums=False)
        arguments = (end - first) // lanes, *ending, first, Fixed(lanes)
        return prepare(ctx, _each_vector, *arguments, config=narrowed(ctx))

    widest = max(spec.dtype.itemsize for spec in (*sources, out) if spec.size == out.size)
    lanes = VECTOR_BYTES // widest
    if (rest := size % lanes) == 0 or size < FEWEST_IN_TWO_LAUNCHES:
        return part(0, size, 1 if rest else lanes)
    vectors, leftovers = part(0, size - rest, lanes), part(size - rest, size, 1)

    def launch(*arrays: Any) -> None:
        vectors(*arrays)
        leftovers(*arrays)

    return launch


def _prepare(ctx: Context, expression: Expr, inputs: Sequence[Spec]) -> Run:
    return prepare_pass(ctx, lower(expression, tuple(spec.dtype for spec in inputs)), inputs)


def _register(op: Op) -> None:
    def prepare_op(ctx: Context, *inputs: Spec, **attrs: Any) -> Run:
        return runner(ctx, _prepare(ctx, expression_of(op, attrs), inputs))

    broadcasts = len(op.inputs) > 1
    kernel(op.name, name="elementwise", layout="ELEMENTWISE", priority=int(broadcasts))(prepare_op)
    if broadcasts:
        kernel(op.name, name="broadcasting", layout=("PLAIN", "NHWC"))(prepare_op)


for _name in ops.__all__:
    if (_op := getattr(ops, _name).op).formula and _name != "cast":  # which takes complex too
        _register(_op)


@kernel("fused_elementwise", name="broadcasting", layout=("PLAIN", "NHWC"))
@kernel("fused_elementwise", name="elementwise", layout="ELEMENTWISE", priority=1)
def fused(ctx: Context, x: list[Spec], *, expression: Expr) -> Run:
    return runner_of_present(_prepare(ctx, expression, x))
