"""Where arrays live, and their specs."""

from opreg.devices.core import HOST, Array, Device, Event, HostDevice, Spec, Step

__all__ = ["HOST", "Array", "Device", "Event", "HostDevice", "Spec", "Step"]
