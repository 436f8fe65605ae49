"""What the lowerings of `com.microsoft` share."""

from functools import partial

from opreg.graph import Builder, Value
from opreg.onnx.table import register_lowering

lowers = partial(register_lowering, domain="com.microsoft")


def plus(call: Builder, x: Value, term: Value | None) -> Value:
    return call("add", x, term) if term else x
