"""What is computed: ops, and calls of them."""

from opreg.op.definition import Attrs, Choice, Definition, F, Op, Sample

__all__ = ["Attrs", "Choice", "Definition", "F", "Op", "Sample"]
