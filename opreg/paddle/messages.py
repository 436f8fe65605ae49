"""The parts of Paddle's `framework.proto` that inference needs, and its element types."""

from typing import Any

import numpy as np
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessages

from opreg.dtypes import as_dtype
from opreg.errors import ModelFileError

# A field is its number and type, with "*" if it is repeated.
_FIELDS = {
    "Program": {"blocks": (1, "Block*")},
    "Block": {"vars": (3, "Variable*"), "ops": (4, "Op*")},
    "Variable": {"name": (1, "string"), "type": (2, "VariableType"), "persistable": (3, "bool")},
    "VariableType": {"kind": (1, "int32"), "dense": (3, "Dense")},
    "Dense": {"tensor": (1, "Tensor")},
    "Tensor": {"dtype": (1, "int32"), "dims": (2, "int64*")},
    "Op": {
        "inputs": (1, "Slot*"),
        "outputs": (2, "Slot*"),
        "type": (3, "string"),
        "attrs": (4, "Attribute*"),
    },
    "Slot": {"name": (1, "string"), "variables": (2, "string*")},
    "Scalar": {"b": (2, "bool"), "i": (3, "int64"), "r": (4, "double")},
    "Attribute": {
        "name": (1, "string"),
        "i": (3, "int32"),
        "f": (4, "float"),
        "s": (5, "string"),
        "ints": (6, "int32*"),
        "floats": (7, "float*"),
        "strings": (8, "string*"),
        "b": (10, "bool"),
        "bools": (11, "bool*"),
        "block": (12, "int32"),
        "l": (13, "int64"),
        "longs": (15, "int64*"),
        "doubles": (16, "double*"),
        "variable": (17, "string"),
        "variables": (18, "string*"),
        "double": (19, "double"),
        "scalar": (20, "Scalar"),
        "scalars": (21, "Scalar*"),
    },
}
_DTYPES = {
    **dict(enumerate(("bool", "int16", "int32", "int64", "float16", "float32", "float64"))),
    **dict(enumerate(("uint8", "int8", "bfloat16", "complex64", "complex128"), 20)),
}
DENSE_TENSOR = 7  # a variable's kind


def _schema() -> FileDescriptorProto:
    schema = FileDescriptorProto(name="paddle.proto")
    for message, fields in _FIELDS.items():
        described = schema.message_type.add(name=message)
        for name, (number, spelled) in fields.items():
            kind, is_repeated, _ = spelled.partition("*")
            field = described.field.add(name=name, number=number)
            field.label = field.LABEL_REPEATED if is_repeated else field.LABEL_OPTIONAL
            if kind in _FIELDS:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = FieldDescriptorProto.Type.Value(f"TYPE_{kind.upper()}")
    return schema


_CLASSES = GetMessages([_schema()], DescriptorPool())


def parse(message: str, data: bytes) -> Any:
    try:
        return _CLASSES[message].FromString(data)
    except DecodeError:
        raise ModelFileError("it is truncated, damaged, or not a Paddle model") from None


def dtype_of(code: int) -> np.dtype[Any]:
    if code not in _DTYPES:
        raise ModelFileError(f"the element type {code} is not supported")
    return as_dtype(_DTYPES[code])
