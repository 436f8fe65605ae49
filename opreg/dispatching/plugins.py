"""Packages that add ops or kernels through the entry-point group `opreg.plugins`."""

import warnings
from importlib.metadata import entry_points

from opreg.dispatching.catalog import Catalog
from opreg.errors import PluginWarning, raised


def load_plugins(catalog: Catalog, problems: dict[str, str | None]) -> None:
    """Import each plug-in, noting what went wrong with it. A broken one leaves nothing behind."""
    for entry in entry_points(group="opreg.plugins"):
        problems[entry.name] = None
        try:
            catalog.load(entry.module)
        except Exception as error:  # a stranger's module can fail in any way
            catalog.forget(entry.module)
            problem = f"importing {entry.module} {raised(error)}"
            problems[entry.name] = problem
            warnings.warn(
                PluginWarning(f"the plug-in {entry.name} is off: {problem}"), stacklevel=1
            )
