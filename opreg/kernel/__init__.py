"""What the author of a kernel or a backend sees."""

from opreg.kernel.definition import Arg, Kernel, Key

__all__ = ["Arg", "Kernel", "Key"]
