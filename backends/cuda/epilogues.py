"""What ends a kernel: read the operands of an elementwise expression, apply it, and store.

A kernel calls `finish(sums, at, wanted, ending)` for each vector of its result. `sums` holds the
vector, `at` is its place in the output, and nothing is read or written unless it is `wanted`.
"""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from opreg import Context, Spec, ops
from opreg.backends.cuda import formulas
from opreg.backends.cuda.language import VECTOR_BYTES, Formula, Pointer, Value
from opreg.backends.cuda.striding import Counters, Dimension, broadcast_strides, counters, merged
from opreg.dtypes import sum_dtype
from opreg.layouts import PLAIN
from opreg.op import Expr, Program, lower
from opreg.ops.activation import ACTIVATIONS

CONVOLUTIONS = ("conv2d", "fused_conv2d", "conv2d_with_epilogue")
SUMS, _OTHER = Expr.input(0), Expr.input(1)
RELU = Expr.apply(ops.relu, SUMS)
_WITH_RESIDUAL = Expr.apply(ops.add, SUMS, _OTHER), Expr.apply(ops.add, _OTHER, SUMS)


class Epilogue(NamedTuple):
    """`expression` of the sums plus the addends that are present, as input 0, and of `operands`."""

    out: Spec
    expression: Expr = SUMS
    operands: Sequence[Spec] = ()
    bias: Spec | None = None  # in a shape that broadcasts to `out`
    residual: Spec | None = None

    @classmethod
    def of(cls, ctx: Context, attrs: Any, *, pixel_axes: int = 0) -> "Epilogue":
        """That of a product or a convolution, whose third input is the bias."""
        (out,), (bias, other, *_) = ctx.outputs, (*ctx.inputs[2:], None, None)
        bias = bias and bias._replace(shape=(*bias.shape, *[1] * pixel_axes), layout=PLAIN)
        if "epilogue" in attrs:
            return cls(out, attrs["epilogue"], other or (), bias)._with_residual()
        name = attrs.get("activation")
        return cls(out, Expr.apply(ACTIVATIONS[name], SUMS) if name else SUMS, (), bias, other)

    def _with_residual(self) -> "Epilogue":
        """The libraries fuse an operand best if they know it to be an addend."""
        if [spec[:3] for spec in self.operands] != [self.out[:3]]:
            return self
        last, as_residual = self.expression, self._replace(operands=(), residual=self.operands[0])
        if last in _WITH_RESIDUAL:
            return as_residual._replace(expression=SUMS)
        if last.op and len(last.args) == 1 and last.args[0] in _WITH_RESIDUAL:
            return as_residual._replace(expression=Expr.apply(last.op, SUMS, **last.attrs))
        return self

    @property
    def addends(self) -> list[Spec]:
        return [spec for spec in (self.bias, self.residual) if spec]

    def program(self) -> Program:
        return lower(self.expression, tuple(spec.dtype for spec in (self.out, *self.operands)))


class Ending(NamedTuple):
    """The argument of `finish`. It follows a kernel's own pointers, since it begins with more."""

    arrays: tuple[Pointer, ...]  # the addends, the operands and the output
    walks: tuple[Counters, ...]  # through those that are broadcast
    parameters: tuple[Value, ...]


def prepare_ending(
    program: Program,
    sources: Sequence[Spec],
    out: Spec,
    lanes: int,
    *,
    addends: int,
    has_sums: bool = True,
) -> tuple[Ending, Formula]:
    """`ending` and `finish`. Input 0 is the sums, if there are any, plus the first `addends`."""
    steps, walks, body, reads = program.steps, list[Counters](), list[str](), list[str]()
    for index, source in enumerate(sources):
        lines, is_vector = _load(index, source, out, lanes, walks)
        body += [f"x{index} = registers(ending.arrays[{index}])", *lines]
        reads.append(f"x{index}[{'lane' if is_vector else 0}]")
    inputs = [" + ".join(["sums[lane]"] * has_sums + reads[:addends]), *reads[addends:]]
    # The store rounds, and so takes the place of a last cast.
    last = steps[-1].operands[0] if steps[-1].primitive == "cast" else len(steps) - 1
    target = f"ending.arrays[{len(sources)}]"
    body += [
        f"results = registers({sum_dtype(steps[last].dtype).name}(0))",
        f"for lane in unrolled({lanes:d}):",
        *(f"    {line}" for line in formulas.statements(steps, inputs, "ending.parameters")),
        f"    results[lane] = v{last}",
        *(
            f"put_if({target} + (at + {first}), results + {first}, {count}, wanted)"
            for first, count in _accesses(out, lanes)
        ),
    ]
    kinds = {step.value: step.dtype for step in steps if step.primitive == "parameter"}
    with np.errstate(over="ignore"):
        parameters = tuple(kinds[at].type(value) for at, value in enumerate(program.parameters))
    ending = Ending(tuple(spec.dtype for spec in (*sources, out)), tuple(walks), parameters)
    return ending, formulas.defined("sums, at, wanted, ending", tuple(body))


def prepare_epilogue(epilogue: Epilogue, lanes: int) -> tuple[Ending, Formula]:
    sources, addends = [*epilogue.addends, *epilogue.operands], len(epilogue.addends)
    return prepare_ending(epilogue.program(), sources, epilogue.out, lanes, addends=addends)


def _load(
    index: int, source: Spec, out: Spec, lanes: int, walks: list[Counters]
) -> tuple[list[str], bool]:
    """Code that reads what a vector needs of a source, and whether that differs by lane."""

    def fetch(first: int | str, offset: str, count: int) -> str:
        return f"fetch(x{index} + {first}, ending.arrays[{index}] + {offset}, {count}, wanted, 0)"

    def vector(start: str) -> list[str]:
        return [fetch(at, f"({start} + {at})", count) for at, count in _accesses(source, lanes)]

    *outer, inner = walk = _walk(source, out)
    if not outer:
        return (vector("at"), True) if inner.first else ([fetch(0, "0", 1)], False)
    walks.append(counters(walk if walk[0].first else walk[1:]))
    offset = f"offsets({{}}, ending.walks[{len(walks) - 1}])[0]"
    if inner.size % lanes == 0 and inner.first == 0:
        return [fetch(0, offset.format("at"), 1)], False
    if inner.size % lanes == 0 and inner.first == 1 and not any(d.first % lanes for d in outer):
        return [f"start = {offset.format('at')}", *vector("start")], True
    gather = fetch("lane", offset.format("at + lane"), 1)
    return [f"for lane in unrolled({lanes:d}):", f"    {gather}"], True


def _walk(source: Spec, out: Spec) -> list[Dimension]:
    """The axes of the output as they lie in memory, with their strides in `source`."""
    if (source.shape, source.layout) == (out.shape, out.layout):
        return [Dimension(prod(out.physical_shape), 1, 0)]
    strides = broadcast_strides(source.shape, source.layout, out.ndim)
    order = out.layout.order or range(out.ndim)
    return merged([Dimension(out.shape[axis], strides[axis], 0) for axis in order])


def _accesses(spec: Spec, lanes: int) -> Iterator[tuple[int, int]]:
    """The first lane and the width of each load or store that a vector takes."""
    count = min(int(lanes), VECTOR_BYTES // spec.dtype.itemsize)
    return ((first, count) for first in range(0, lanes, count))
