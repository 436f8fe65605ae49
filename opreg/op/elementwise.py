"""What follows from a formula: an op's shape rule, reference, samples and decomposition."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from opreg.cache import BoundedCache, freeze
from opreg.devices.core import Spec
from opreg.dtypes import FLOATS, NAMES, is_inexact, promoted
from opreg.errors import InvalidArgumentError
from opreg.layouts import Shape
from opreg.op.definition import Attrs, Op, Sample
from opreg.op.expression import Expr
from opreg.op.origins import Origin
from opreg.op.program import DType, Program, lower
from opreg.op.symbolic import BOOL

_expressions: BoundedCache[Hashable, Expr] = BoundedCache(1024)


def elementwise_op(
    name: str,
    function: Callable[..., Any],
    formula: Callable[..., Any],
    edges: Sequence[float],
    definition: dict[str, Any],
) -> Op:
    """`function` gives the signature. What `definition` says is not derived."""
    parameters = inspect.signature(function).parameters.values()
    inputs = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL and p.default is p.empty]
    definition = {"inputs": inputs, "dtypes": FLOATS} | definition
    op = Op(name, function, formula, Origin.of(function), formula=formula, **definition)
    op.reference = partial(_reference, op)
    op.normalize = op.normalize or partial(_numbers, op)
    op.infer = op.infer or partial(_specs, op)
    op.samples = op.samples or partial(_samples, op, edges)
    if not op.origin.is_built_in:  # which have kernels of their own
        op.decompose = op.decompose or partial(_as_expression, op)
    # Tracing now refuses a formula where it is written, and not where it is first called.
    dtypes = [np.dtype(op.dtypes[-1])] * len(op.inputs)
    result = _program(op, dtypes, _required(op)).dtype
    if len(op.inputs) > 1 and result == dtypes[0] != BOOL:
        op.dtype_from = op.dtype_from or op.outputs[0]
    return op


def expression_of(op: Op, attrs: Attrs) -> Expr:
    """The op, applied to its inputs in order."""
    key = op, freeze(attrs) if attrs else None
    if known := _expressions.get(key):
        return known
    return _expressions.keep(key, Expr.apply(op, *map(Expr.input, range(len(op.inputs))), **attrs))


def broadcast_shape(specs: Sequence[Spec]) -> Shape:
    """By comparisons alone, so that it also works on a compiler's symbolic sizes."""
    shape = list(specs[0].shape)
    for spec in specs[1:]:
        shape[:0] = [1] * (len(spec.shape) - len(shape))
        for axis, size in enumerate(spec.shape, len(shape) - len(spec.shape)):
            if shape[axis] == 1:
                shape[axis] = size
            elif size != 1 and size != shape[axis]:
                got = " and ".join(str(each.shape) for each in specs)
                raise InvalidArgumentError(f"expected shapes that broadcast, got {got}")
    return tuple(shape)


def _program(op: Op, dtypes: Sequence[DType], attrs: Attrs) -> Program:
    return lower(expression_of(op, attrs), tuple(dtypes))


def _defaults(op: Op) -> Attrs:
    return {name: op.signature.parameters[name].default for name in op.attrs}


def _required(op: Op) -> Attrs:
    """A value for each attribute that has no default."""
    return {name: 2 for name, value in _defaults(op).items() if value is inspect.Parameter.empty}


def _numbers(op: Op, /, *inputs: Any, **attrs: Any) -> Attrs:
    """An attribute whose default is a float is a float. No attribute is a NumPy scalar."""
    if not attrs:
        return attrs
    for name, default in _defaults(op).items():
        if type(default) is float:
            if not isinstance(attrs[name], numbers.Real):
                raise InvalidArgumentError(f"expected a number for {name}, got {attrs[name]!r}")
            attrs[name] = float(attrs[name])
    return {name: x.item() if isinstance(x, np.generic) else x for name, x in attrs.items()}


def _result_dtype(op: Op, inputs: Sequence[Any], attrs: Attrs) -> DType:
    return _dtype_for(op, tuple([x.dtype for x in inputs]), expression_of(op, attrs))


@lru_cache(1024)
def _dtype_for(op: Op, dtypes: tuple[DType, ...], expression: Expr) -> DType:
    common = promoted(*dtypes)
    return lower(expression, dtypes).dtype if NAMES[common] in op.dtypes else common


def _specs(op: Op, /, *inputs: Spec, **attrs: Any) -> Spec:
    return Spec(broadcast_shape(inputs), _result_dtype(op, inputs, attrs))


@np.errstate(all="ignore")
def _reference(op: Op, /, *inputs: np.ndarray, **attrs: Any) -> np.ndarray:
    """The formula itself, with float64 for every float, rounded once."""
    assert op.formula
    common = promoted(*(x.dtype for x in inputs))
    wide = np.float64 if is_inexact(common) else common
    arrays = np.broadcast_arrays(*(x if x.dtype == BOOL else x.astype(wide) for x in inputs))
    attrs = _defaults(op) | attrs
    return np.array(op.formula(*arrays, **attrs), _result_dtype(op, inputs, attrs))


def _as_expression(op: Op, call: Callable[..., Any], /, *inputs: Any, **attrs: Any) -> Any:
    return call("fused_elementwise", inputs, expression=expression_of(op, attrs))


def _samples(
    op: Op, edges: Sequence[float], rng: np.random.Generator, dtype: DType
) -> Iterator[Sample]:
    def sample(*shapes: Shape, **attrs: Any) -> Sample:
        """The inputs take the shapes in turn."""
        sizes = [shapes[at % len(shapes)] for at in range(len(op.inputs))]
        draws = [4 * rng.standard_normal(size) for size in sizes]
        arrays = [x if is_inexact(dtype) else np.int64(x) for x in draws]
        return Sample(*(np.asarray(x).astype(dtype) for x in arrays), **_required(op) | attrs)

    floats = {name: x for name, x in _defaults(op).items() if type(x) is float}
    yield sample(())
    yield sample((0, 16, 2, 2))
    yield sample((3, 67), **{name: 0.75 * x + 1.25 for name, x in floats.items()})
    yield sample((2, 17, 3, 5))
    if len(op.inputs) > 1:
        yield sample((2, 17, 3, 5), (17, 1, 1))
        yield sample((3, 1), (2, 1, 5))
    if is_inexact(dtype):
        points = np.array([-90, -1, -0.0, 0, 1e-4, 1, 90, *edges], dtype)
        yield Sample(*(np.roll(points, at) for at in range(len(op.inputs))), **_required(op))
