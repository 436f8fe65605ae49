"""Where arrays live, and their specs."""

from opreg.devices.core import HOST, Array, Device, HostDevice, Spec, Step

__all__ = ["HOST", "Array", "Device", "HostDevice", "Spec", "Step"]
