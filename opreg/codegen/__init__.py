"""Vector code for the host, written in Python and compiled by LLVM. See docs/codegen.md."""

from opreg.codegen.code import Code, Pointer, Variable
from opreg.codegen.dots import dot, has_byte_dots, has_saturating_dots, saturating_dot
from opreg.codegen.elementwise import Elementwise
from opreg.codegen.function import Function, Launch, generated
from opreg.codegen.machine import vector_bytes
from opreg.codegen.programs import parameters_of, translate
from opreg.codegen.threads import INLINE, OpenMp, Pool, Threads
from opreg.codegen.value import Number, Value

__all__ = [
    "INLINE",
    "Code",
    "Elementwise",
    "Function",
    "Launch",
    "Number",
    "OpenMp",
    "Pointer",
    "Pool",
    "Threads",
    "Value",
    "Variable",
    "dot",
    "generated",
    "has_byte_dots",
    "has_saturating_dots",
    "parameters_of",
    "saturating_dot",
    "translate",
    "vector_bytes",
]
