"""Printing the steps of an elementwise expression in the kernel language.

The text holds numbers and names of ours alone, and is all that the compiled code depends on.
"""

import hashlib
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from opreg.backends.cuda import language
from opreg.backends.cuda.language import MATHS, Formula, Value, inline, like
from opreg.backends.cuda.striding import offsets
from opreg.dtypes import INTEGERS, is_inexact, sum_dtype
from opreg.op import Step

# The other primitives are the functions of their names in `MATHS`.
_OPERATORS = {
    "cast": "{}",
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "negative": "-{}",
    "absolute": "abs({})",
    "equal": "{} == {}",
    "not_equal": "{} != {}",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "greater": "{} > {}",
    "greater_equal": "{} >= {}",
    "bitwise_and": "{} & {}",
    "bitwise_or": "{} | {}",
    "bitwise_xor": "{} ^ {}",
    "invert": "~{}",
    "maximum": "choose(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "minimum": "choose(({0} < {1}) | ({0} != {0}), {0}, {1})",
    # These two are for a bound that is no NaN.
    "at_least": "choose({0} <= {1}, {1}, {0})",
    "at_most": "choose({0} >= {1}, {1}, {0})",
    "where": "choose({}, {}, {})",
}
_SHORT_FLOATS = ("float16", "bfloat16")


@inline
def _choose(condition: bool, x: Value, y: Value) -> Value:
    return x if condition else y


@inline
def _integer_power(x: Value, y: Value) -> Value:
    result, one = like(x, 1), like(y, 1)
    while y >= one:
        result = like(x, result * x) if y & one else result
        x, y = like(x, x * x), like(y, y >> one)
    return result


_NAMESPACE = {
    "__name__": __name__,
    **{name: np.dtype(name).type for name in ("bool", *INTEGERS, "float32", "float64")},
    **{name: getattr(language, name) for name in ("fetch", "put_if", "registers", "unrolled")},
    **MATHS,
    "choose": _choose,
    "integer_power": _integer_power,
    "offsets": offsets,
    "inf": math.inf,
    "nan": math.nan,
}


def _is_number(step: Step) -> bool:
    return step.primitive == "constant" and not math.isnan(step.value)


def statements(steps: Sequence[Step], inputs: Sequence[str], parameters: str) -> Iterator[str]:
    """`v0 = ...` for each step, given the code of each input and of the tuple of parameters."""
    approximate = set[int]()  # the steps that come of an exponential
    for at, (primitive, dtype, operands, value) in enumerate(steps):
        names, kind = [f"v{operand}" for operand in operands], dtype.name
        if primitive == "exp" or approximate.intersection(operands):
            approximate.add(at)
        is_rough = kind == "float32" and steps[-1].dtype.name in _SHORT_FLOATS
        if primitive == "divide" and operands[1] in approximate:
            primitive = "rough_divide" if is_rough else "quick_divide"
        elif primitive in ("exp", "erfc") and is_rough:
            primitive = f"quick_{primitive}"
        elif primitive in ("maximum", "minimum") and _is_number(steps[operands[1]]):
            primitive = "at_least" if primitive == "maximum" else "at_most"
        elif primitive == "power" and not is_inexact(dtype):
            primitive = "integer_power"
        if primitive == "input":
            code, kind = inputs[value], sum_dtype(dtype).name
        elif primitive == "parameter":
            code = f"{parameters}[{value}]"
        elif primitive == "constant":
            code = repr(dtype.type(value).item())
        elif primitive in _OPERATORS:
            code = _OPERATORS[primitive].format(*names)
        else:
            code = f"{primitive}({', '.join(names)})"
        yield f"v{at} = {kind}({code})"  # left alone, numba would widen


@lru_cache(1024)
def defined(signature: str, body: tuple[str, ...]) -> Formula:
    """An `@inline` function. Its name, by which compiled code is cached, is a digest of it."""
    text = "\n    ".join((f"({signature}):", *body))
    name = f"formula_{hashlib.sha256(text.encode()).hexdigest()[:32]}"
    namespace: dict[str, Any] = dict(_NAMESPACE)
    exec(f"def {name}{text}", namespace)
    namespace[name].text = signature, body
    return inline(namespace[name])
