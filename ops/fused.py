"""Runs of elementwise ops as one op, alone or after a convolution or a matrix product."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, Unpack

import numpy as np

from opreg import KernelNotFoundError, Sample, Spec, Tensor, define_op
from opreg.dtypes import FLOATS, REAL
from opreg.op import Attrs, Choice, Expr, Op, broadcast_shape, lower
from opreg.ops import (
    activation,
    arithmetic,
    checks,
    convolution,
    elementary,
    linalg,
    logic,
    quantization,
)
from opreg.ops.activation import ACTIVATIONS, leaky_relu, relu, swish
from opreg.ops.arithmetic import add, maximum, multiply
from opreg.ops.checks import Ints
from opreg.ops.logic import less, where
from opreg.ops.manipulation import cast
from opreg.ops.sampling import DType, Rng, values
from opreg.tensors import TensorLike

_X, _Y, _Z = map(Expr.input, range(3))
SUMS = _X  # of a product, in its epilogue

# What a backend has a kernel for, beside `cast`, which takes complex numbers too.
ELEMENTWISE_OPS: list[Op] = [
    function.op
    for module in (activation, arithmetic, elementary, logic, quantization)
    for function in vars(module).values()
    if isinstance(getattr(function, "op", None), Op) and function.op.formula
]


@cache
def cast_to(dtype: DType) -> Expr:
    return Expr.apply(cast, _X, dtype=dtype)


def epilogue_of(attrs: Attrs, has_operands: bool = False) -> Expr:
    """With `operands_of`, it lets one kernel serve `conv2d`, `fused_conv2d` and the general op."""
    return attrs.get("epilogue") or _fused_epilogue(attrs.get("activation"), has_operands)


def operands_of(fourth_input: Any) -> list[Any]:
    """The operands of an epilogue, given a residual, None, or the operands themselves."""
    if type(fourth_input) is list:
        return fourth_input
    return [] if fourth_input is None else [fourth_input]


@cache
def _fused_epilogue(activation: str | None, has_residual: bool) -> Expr:
    total = Expr.apply(add, SUMS, _Y) if has_residual else SUMS
    return Expr.apply(ACTIVATIONS[activation], total) if activation else total


def _fused_specs(x: list[Spec], *, expression: Expr) -> Spec:
    if not isinstance(expression, Expr):
        checks.refuse("an opreg.op.Expr", repr(expression))
    checks.expect(None not in x, "a tensor for each operand", None)
    if unread := set(range(len(x))) - expression.inputs:
        checks.refuse(f"only the inputs that {expression} reads", f"also {sorted(unread)}")
    return Spec(broadcast_shape(x), lower(expression, tuple(spec.dtype for spec in x)).dtype)


def specs_after(product: Spec, operands: list[Spec], epilogue: Expr, casts: bool = False) -> Spec:
    """An epilogue keeps the shape of the product and, unless it `casts`, the dtype."""
    out = _fused_specs([product, *operands], expression=epilogue)
    wanted = product._replace(dtype=out.dtype) if casts else product
    if (out.shape, out.dtype) != (wanted.shape, wanted.dtype):
        got, expected = (f"{spec.dtype}{list(spec.shape)}" for spec in (out, wanted))
        checks.refuse(f"an epilogue that gives {expected}", got)
    return out


def _conv2d_specs(
    input: Spec,
    filter: Spec,
    bias: Spec | None,
    operands: list[Spec],
    *,
    epilogue: Expr,
    **attrs: Any,
) -> Spec:
    product = convolution.fused_conv2d_specs(input, filter, bias, None, activation=None, **attrs)
    return specs_after(product, operands, epilogue)


def _linear_specs(
    x: Spec, weight: Spec, bias: Spec | None, operands: list[Spec], *, epilogue: Expr
) -> Spec:
    return specs_after(linalg.linear_specs(x, weight, bias), operands, epilogue)


def _fused_reference(x: list[np.ndarray], *, expression: Expr) -> np.ndarray:
    return lower(expression, tuple(array.dtype for array in x)).evaluate(*x)


def _reference_after(product: Any) -> Callable[..., np.ndarray]:
    def reference(
        x: Any, weight: Any, bias: Any, operands: Any, epilogue: Expr, **attrs: Any
    ) -> Any:
        program = lower(epilogue, tuple(array.dtype for array in (x, *operands)))
        unrounded = product.op.reference(x.astype(np.float64), weight, bias, **attrs)
        return program.evaluate(unrounded, *operands)

    return reference


def _in_turn(call: Callable[..., Any], inputs: Sequence[Any], expression: Expr) -> Any:
    return expression.evaluate(lambda op, *args, **attrs: call(op.name, *args, **attrs), inputs)


def _unfused(call: Callable[..., Any], x: Sequence[Any], *, expression: Expr) -> Any:
    ops = [node.op for node in expression.nodes() if node.op]
    if len(ops) == 1 and ops[0].decompose:  # it would decompose into this call again
        raise KernelNotFoundError(f"has nothing to take apart in {expression}")
    return _in_turn(call, x, expression)


def _unfused_after(product: str) -> Callable[..., Any]:
    def decompose(
        call: Any, x: Any, weight: Any, bias: Any, operands: Any, epilogue: Expr, **attrs: Any
    ) -> Any:
        return _in_turn(call, [call(product, x, weight, bias, **attrs), *operands], epilogue)

    return decompose


def _fused_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    expression = Expr.apply(where, Expr.apply(less, _X, _Y), _Z, Expr.apply(maximum, _X, _Z))
    image = (2, 17, 3, 5)
    for shapes in ((image, image, image), (image, (17, 1, 1), ()), ((3, 1), (67,), (2, 1, 1))):
        yield Sample([values(rng, dtype, *shape) for shape in shapes], expression=expression)
    if dtype.name in FLOATS:
        gated = Expr.apply(multiply, Expr.apply(swish, Expr.apply(add, _X, 0.5)), _Y)
        yield Sample(
            [values(rng, dtype, *image), values(rng, dtype, 2, 17, 1, 1)], expression=gated
        )


def _with_epilogues(
    rng: Rng, dtype: DType, product: Any, samples: Iterator[Sample]
) -> Iterator[Sample]:
    epilogues = [
        Expr.apply(leaky_relu, _X, negative_slope=0.25),
        Expr.apply(relu, Expr.apply(add, _X, _Y)),
        Expr.apply(add, Expr.apply(multiply, Expr.apply(swish, _X), _Y), _Z),
    ]
    for index, sample in enumerate(samples):
        inputs, epilogue = (*sample.inputs, None)[:3], epilogues[index % len(epilogues)]
        attrs = {name: value for name, value in sample.attrs.items() if name != "activation"}
        full = np.array(product(*inputs, **attrs, backend="reference").shape)
        shapes = [np.where(rng.random(len(full)) < 0.4, 1, full), full]
        operands = [values(rng, dtype, *shape) for shape in shapes[: len(epilogue.inputs) - 1]]
        yield Sample(*inputs, operands, epilogue=epilogue, **attrs)


@define_op(
    inputs=["*x"],
    dtypes=REAL,
    infer=_fused_specs,
    reference=_fused_reference,
    decompose=_unfused,
    samples=_fused_samples,
)
def fused_elementwise(
    x: Sequence[TensorLike], *, expression: Expr, **choice: Unpack[Choice]
) -> Tensor:
    """`expression` of the tensors `x`, in one pass. 16-bit floats are rounded only at the end."""


@define_op(
    inputs=["input", "filter", "bias?", "*operands?"],
    images=["input", "operands", "out"],
    broadcasts=["operands"],
    dtypes=FLOATS,
    normalize=convolution.normalize,
    infer=_conv2d_specs,
    reference=_reference_after(convolution.fused_conv2d),
    decompose=_unfused_after("fused_conv2d"),
    samples=lambda rng, dtype: _with_epilogues(
        rng, dtype, convolution.fused_conv2d, convolution.fused_conv2d_samples(rng, dtype)
    ),
)
def conv2d_with_epilogue(
    input: TensorLike,
    filter: TensorLike,
    bias: TensorLike | None = None,
    operands: Sequence[TensorLike] = (),
    strides: Ints = (1, 1),
    paddings: Ints = (0, 0),
    padding_algorithm: str = "EXPLICIT",
    dilations: Ints = (1, 1),
    groups: int = 1,
    data_format: str = "NCHW",
    *,
    epilogue: Expr,
    **choice: Unpack[Choice],
) -> Tensor:
    """`epilogue` of `conv2d(input, filter) + bias`, as its input 0, and of `operands`.

    It keeps the convolution's shape and dtype. With "NHWC" an operand has rank 4 or one element.
    """


@define_op(
    inputs=["x", "weight", "bias?", "*operands?"],
    dtypes=FLOATS,
    infer=_linear_specs,
    reference=_reference_after(linalg.linear),
    decompose=_unfused_after("linear"),
    samples=lambda rng, dtype: _with_epilogues(
        rng, dtype, linalg.linear, linalg.linear_samples(rng, dtype)
    ),
)
def linear_with_epilogue(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    operands: Sequence[TensorLike] = (),
    *,
    epilogue: Expr,
    **choice: Unpack[Choice],
) -> Tensor:
    """`epilogue` of `x @ weight + bias`, as its input 0, and of `operands`.

    It keeps the product's shape and dtype.
    """
