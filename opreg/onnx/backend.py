"""The interface of `onnx.backend.base`, on which ONNX's own test suite runs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, defs, helper
from onnx.backend import base

from opreg.errors import BackendUnavailableError, InvalidArgumentError, ModelFileError, unknown
from opreg.onnx.reader import source_of
from opreg.registry import default_registry
from opreg.runtime.model import Model

_BACKEND_OF = {"CPU": None, "CUDA": "cuda", "CUDA:0": "cuda"}


class Prepared(base.BackendRep):
    def __init__(self, model: Model) -> None:
        self.model = model
        self._outputs = base.namedtupledict("Outputs", [port.name for port in model.outputs])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[np.ndarray, ...]:
        """On a list of arrays, a dict of them or one alone. Results index by position or name."""
        if isinstance(inputs, Mapping):
            results = self.model(**inputs)
        else:
            results = self.model(*(inputs if isinstance(inputs, list | tuple) else [inputs]))
        return self._outputs(*(result.numpy() for result in results))


class Backend(base.Backend):
    """Each method also takes `backend=`, as `opreg.load` does."""

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> Prepared:
        if device not in _BACKEND_OF:
            raise InvalidArgumentError(unknown("device", device, _BACKEND_OF))
        backend = kwargs.get("backend", _BACKEND_OF[device])
        return Prepared(Model(default_registry.dispatcher, source_of(model), backend))

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            source_of(model)
        except ModelFileError:
            return False
        return cls.supports_device(device)

    @classmethod
    def run_node(
        cls,
        node: NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        given = inputs.items() if isinstance(inputs, Mapping) else None
        named = dict(given or zip(filter(None, node.input), inputs, strict=False))
        sources, results = (
            [helper.make_empty_tensor_value_info(name) for name in names if name]
            for names in (named, node.output)
        )
        opset = kwargs.get("opset_version", defs.onnx_opset_version())
        model = helper.make_model(
            helper.make_graph([node], "node", sources, results),
            opset_imports=[helper.make_opsetid(node.domain, opset)],
        )
        return cls.run_model(model, named, device, **kwargs)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            default_registry.dispatcher.scope().require(_BACKEND_OF[device])
        except (KeyError, BackendUnavailableError):
            return False
        return True
