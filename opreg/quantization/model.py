"""`opreg.quantize`, and the model that it returns."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable
from contextlib import closing
from itertools import chain
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import msgspec

from opreg.errors import ConfigWarning, InvalidArgumentError, InvalidTypeError, unknown
from opreg.graph.core import Graph
from opreg.graph.examples import Examples
from opreg.quantization.calibration import calibrated
from opreg.quantization.insertion import inserted
from opreg.quantization.layers import matches
from opreg.quantization.measuring import add_outputs, float_outputs, measured
from opreg.quantization.placement import placed
from opreg.quantization.ranges import Method, check_method
from opreg.quantization.recipe import Recipe
from opreg.quantization.report import Noise, Report
from opreg.quantization.samples import Sample, samples_of
from opreg.quantization.search import fewest_in_float
from opreg.runtime.explanation import ModelExplanation
from opreg.runtime.model import Model
from opreg.runtime.variants import rewritten_by

_NO_LAYERS = (
    "[quantize] found no layer to quantise. Expected a loaded, captured or compiled model with "
    "linear layers, or in the mode 'static' convolutions. Their weights must be constants (for "
    "torch.compile, see its option `freeze`), and float32 unless the mode is 'weights'."
)


class _Quantizing:
    """The pass. It remembers what it has met in all of a model's graphs."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self.aliases: set[str] = set()
        self.quantized: dict[str, None] = {}

    def __call__(self, graph: Graph, known: Examples) -> Graph:
        placement = placed(graph, known, self._recipe)
        self.aliases.update(alias for layer in placement.found for alias in layer.aliases)
        self.quantized |= dict.fromkeys(each.layer.name for each in placement.layers)
        if left := placement.uncalibrated:
            note = (
                f"{len(left)} layers stay in float, first {left[0].name}: calibration saw them "
                "with other weights, with nothing but zeros, or not at all"
            )
            warnings.warn(ConfigWarning(note), stacklevel=1)
            graph = graph.with_notes([note])
        return inserted(graph, known, placement)


class QuantizedModel:
    """Call it as you would the float model, which it leaves as it is, and whose weights it holds.

    Threads may share one, and it pickles if that model does.
    """

    def __init__(
        self, model: Callable[..., Any], recipe: Recipe, example: Sample | None = None
    ) -> None:
        self._model, self._recipe, self._example = model, recipe, example
        self._pass = _Quantizing(recipe)
        self._unchecked: tuple[str, ...] | None = ()  # names that a first call must find
        self.__wrapped__ = model  # for `inspect.signature`
        if isinstance(model, Model):
            self.inputs, self.outputs = model.inputs, model.outputs

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with rewritten_by(self._pass):
            result = self._model(*args, **kwargs)
        if self._unchecked is not None:
            self._check_names(self._unchecked)
            self._unchecked = None
        return result

    def explain(self, /, *args: Any, **kwargs: Any) -> ModelExplanation:
        """Say what a call would run, as the float model's own `explain` does."""
        with rewritten_by(self._pass):
            return self._model.explain(*args, **kwargs)  # type: ignore[attr-defined]

    @property
    def layers(self) -> list[str]:
        """The names of the layers that are quantised, in all calls so far."""
        return list(self._pass.quantized)

    def keeping_float(self, layers: Iterable[str]) -> QuantizedModel:
        """Another model from the same calibration, in which these layers stay in float too."""
        return self._with_float(layers := _names(layers))._tried(layers)

    def report(self, samples: Iterable[Any]) -> Report:
        """Measure the noise of each layer and of the outputs, against the float model."""
        with closing(samples_of(samples, "Measuring")) as calls:
            return measured(self._model, calls, self._recipe)

    def search(self, samples: Iterable[Any], max_error: float) -> list[str]:
        """The fewest layers found for `keeping_float` that bring the outputs within `max_error`.

        The error is that of `report(samples).output`: 0.01 is 1% of the outputs' norm.
        """
        if not (isinstance(max_error, int | float) and max_error >= 0):
            raise InvalidArgumentError(f"[search] expected an error from 0 up, got {max_error!r}")
        calls = list(samples_of(samples))
        wanted = [float_outputs(sample.given_to(self._model, None)) for sample in calls]
        for sample in calls:
            sample.given_to(self, None)  # which finds the layers

        def error_of(kept: frozenset[str]) -> float:
            noise, trial = Noise(), self._with_float(kept)
            for sample, want in zip(calls, wanted, strict=True):
                add_outputs(noise, float_outputs(sample.given_to(trial, None)), want)
            return noise.error

        return fewest_in_float(self.layers, error_of, max_error)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a standard `.onnx` file, if the model came from one, or its recipe as `.json`."""
        file = Path(path).expanduser()
        if file.suffix.lower() == ".json":
            return self._recipe.write(file)
        if file.suffix.lower() != ".onnx":
            raise InvalidArgumentError(f"[save] expected a name in .onnx or .json, got {path}")
        write = resolve_name("opreg.onnx.quantizing:write")
        return write(self._model, self._recipe, self._example, file)

    def _with_float(self, layers: Iterable[str]) -> QuantizedModel:
        kept = (*self._recipe.keep_float, *layers)
        recipe = msgspec.structs.replace(self._recipe, keep_float=kept)
        return QuantizedModel(self._model, recipe, self._example)

    def _tried(self, names: tuple[str, ...]) -> QuantizedModel:
        """Whatever is wrong shows now if there is an example, and else in the first call."""
        self._unchecked = names
        if self._example:
            self._example.given_to(self, None)
        return self

    def _check_names(self, names: Iterable[str]) -> None:
        if not (aliases := self._pass.aliases):
            raise InvalidArgumentError(_NO_LAYERS)
        for name in names:
            is_elsewhere = matches(name, (layer.name for layer in self._recipe.layers))
            if not (matches(name, aliases) or is_elsewhere):
                raise InvalidArgumentError(f"[quantize] {unknown('layer', name, aliases)}")

    def __reduce__(self) -> tuple[Any, ...]:
        return QuantizedModel, (self._model, self._recipe)

    def __repr__(self) -> str:
        return f"QuantizedModel({self._model!r}, mode={self._recipe.mode!r})"


def quantize(
    model: Callable[..., Any],
    samples: Iterable[Any] | None,
    recipe: Recipe,
    keep_float: Iterable[str],
    calibration: tuple[Method, float] | None,
) -> QuantizedModel:
    """With a `calibration`, which is a method and a percentile, the samples complete the recipe."""
    if isinstance(model, QuantizedModel) or not callable(model):
        raise InvalidTypeError(f"[quantize] expected a float model, got {type(model).__name__}")
    names = _names(keep_float)
    recipe = msgspec.structs.replace(recipe, keep_float=(*recipe.keep_float, *names))
    if calibration:
        check_method(*calibration)
    if samples is None:
        if calibration and recipe.mode == "static":
            raise InvalidArgumentError(
                "[quantize] expected samples to calibrate on; the modes 'dynamic' and 'weights' "
                "need none"
            )
        return QuantizedModel(model, recipe)._tried(names)
    if not calibration or recipe.mode == "weights":
        return QuantizedModel(model, recipe, next(samples_of(samples)))._tried(names)
    with closing(samples_of(samples, "Calibrating")) as calls:  # and with them the progress bar
        example = next(calls)
        recipe = calibrated(model, chain([example], calls), recipe, *calibration)
    return QuantizedModel(model, recipe, example)._tried(names)


def _names(given: Iterable[str]) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(name, str) for name in names):
        raise InvalidTypeError(f"[quantize] expected names of layers, got {given!r}")
    return names
