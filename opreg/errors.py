"""Every error and warning that opreg raises."""

import os
import sys
from collections.abc import Iterable


class OpregError(Exception):
    """The base of all our errors."""


class InvalidArgumentError(OpregError, ValueError):
    """A shape, attribute or name that the call cannot take."""


class InvalidTypeError(OpregError, TypeError):
    """An argument of the wrong kind, or one that is missing or unknown."""


class UnknownNameError(InvalidArgumentError, LookupError):
    """No op, backend, layout or device has this name."""


class RegistrationError(OpregError, ValueError, TypeError):
    """An op, kernel, layout or backend cannot be registered as it was given."""


class KernelNotFoundError(OpregError, NotImplementedError):
    """No kernel takes this call."""


class Declined(OpregError):
    """Raised with a reason by a preparing kernel or a pattern, to leave the work to another."""


class KernelResultError(OpregError, RuntimeError):
    """A kernel returned something other than what its op promises."""


class BackendUnavailableError(OpregError, RuntimeError):
    """A backend cannot run on this machine. The message gives the cause and the remedy."""


class OutOfMemoryError(OpregError, MemoryError):
    """A device has no room for an array."""


class ConfigError(OpregError, ValueError):
    """A mistake in a configuration file or in `options`."""


class ModelFileError(OpregError, ValueError):
    """A model's file is missing, damaged, or asks for something that opreg cannot run."""


class NonFiniteError(OpregError, FloatingPointError):
    """Under `check_nan_inf`, an op met or made a NaN or an infinity."""


class CaptureError(OpregError, RuntimeError):
    """A function does something that a replay could not repeat."""


class CaptureWarning(OpregError, UserWarning):
    """A captured function is called in full each time, since a replay could go stale."""


class ConfigWarning(OpregError, UserWarning):
    """A file was tuned on other hardware and is ignored, or a rule can never match."""


class PluginWarning(OpregError, UserWarning):
    """A plug-in could not be imported, and is left out."""


class FallbackWarning(OpregError, UserWarning):
    """A call ran on another backend than the one named."""


def unknown(kind: str, name: object, known: Iterable[str], likely: Iterable[str] = ()) -> str:
    """Say that `name` is unknown, with a `likely` or the nearest known name, or else all."""
    from difflib import get_close_matches

    spellings = {option.lower(): str(option) for option in known}
    meant = [each for each in likely if each in spellings]
    if close := meant or get_close_matches(str(name).lower(), spellings, n=1):
        return f"unknown {kind} {name!r}; did you mean {spellings[close[0]]!r}?"
    return f"unknown {kind} {name!r}; known: {', '.join(sorted(spellings.values())) or 'none'}"


def raised(error: BaseException) -> str:
    """Say what a user's code raised, and the last line on the way that is not in a library."""
    import traceback

    frames = traceback.extract_tb(error.__traceback__)
    libraries = (sys.prefix, sys.base_prefix, os.path.dirname(__file__) + os.sep, "<")
    places = [
        f" at {f.filename}:{f.lineno}" for f in frames if not f.filename.startswith(libraries)
    ]
    return f"raised {type(error).__name__}{''.join(places[-1:])}: {error}"
