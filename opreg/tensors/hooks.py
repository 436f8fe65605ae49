"""What tensors need of the default registry, which stands above them. `opreg` fills both in."""

from collections.abc import Callable
from typing import Any

from opreg.devices.core import Device

dispatch: Callable[..., Any]
find_device: Callable[[str], Device]
