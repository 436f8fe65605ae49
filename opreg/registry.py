"""The registry: everything that a user can ask of a dispatcher."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, Unpack, overload

from opreg import observers
from opreg.dispatching.catalog import loading, make_kernels
from opreg.dispatching.dispatcher import DefaultDispatcher, Dispatcher
from opreg.errors import (
    RegistrationError,
    UnknownNameError,
    unknown,
)
from opreg.kernel.backend import Backend
from opreg.kernel.definition import ArgRule, Kernel
from opreg.kernel.variants import Params
from opreg.layouts import register_layout
from opreg.op.definition import Definition, F, Op, OpFunction, P
from opreg.op.elementwise import elementwise_op
from opreg.op.origins import Origin
from opreg.tensors.core import Tensor, constant, tensor

if TYPE_CHECKING:
    from opreg.dispatching.explanation import Explanation
    from opreg.dispatching.plan import Plan
    from opreg.quantization.model import QuantizedModel
    from opreg.quantization.ranges import Method
    from opreg.quantization.recipe import Mode
    from opreg.runtime.model import Model
    from opreg.tools.bringup import Coverage
    from opreg.tools.closeness import Tolerances
    from opreg.tools.comparing import Comparison
    from opreg.tools.profiling.profile import Profile
    from opreg.tools.tracing import Trace
    from opreg.tools.tuning.bench import Timings
    from opreg.tools.tuning.tune import Tuning
    from opreg.tools.workload import Workload

B = TypeVar("B", bound=Backend | type[Backend])


class Registry:
    """Ops, kernels, backends and configuration. A new one starts with the built-in ones alone."""

    register_layout = staticmethod(register_layout)

    def __init__(self) -> None:
        self.dispatcher = Dispatcher(_searched)

    @overload
    def define_op(self, name: Callable[P, Any], /) -> OpFunction[P]: ...
    @overload
    def define_op(
        self, name: str | None = None, *, reference: Callable[..., Any], **_: Unpack[Definition]
    ) -> Callable[[F], F]: ...
    @overload
    def define_op(
        self, name: str | None = None, **_: Unpack[Definition]
    ) -> Callable[[Callable[P, Any]], OpFunction[P]]: ...

    def define_op(
        self, name: Any = None, *, reference: Any = None, **definition: Unpack[Definition]
    ) -> Any:
        """Decorate a NumPy function to make it an op, and get the function that dispatches it.

        Inputs stand before the `*` and attributes after it, unless `inputs` names the inputs. With
        `reference`, the decorated function gives only the signature and the documentation.
        """
        _check_keywords(definition)
        if callable(name):
            return self.define_op(reference=reference, **definition)(name)

        def define(function: Callable[..., Any]) -> Callable[..., Any]:
            title, origin = name or function.__name__, Origin.of(function)
            return self._add_op(Op(title, function, reference or function, origin, **definition))

        return define

    @overload
    def define_elementwise(self, name: Callable[P, Any], /) -> OpFunction[P]: ...
    @overload
    def define_elementwise(
        self,
        name: str | None = None,
        *,
        formula: Callable[..., Any],
        edges: Sequence[float] = (),
        **_: Unpack[Definition],
    ) -> Callable[[F], F]: ...
    @overload
    def define_elementwise(
        self, name: str | None = None, *, edges: Sequence[float] = (), **_: Unpack[Definition]
    ) -> Callable[[Callable[P, Any]], OpFunction[P]]: ...

    def define_elementwise(
        self,
        name: Any = None,
        *,
        formula: Any = None,
        edges: Sequence[float] = (),
        **definition: Unpack[Definition],
    ) -> Any:
        """Decorate a NumPy formula to make it an op that runs on every backend, and fuses.

        `edges` are values for the samples to include. With `formula`, the decorated function gives
        only the signature and the documentation. The other keywords are those of `define_op`.
        """
        _check_keywords(definition)
        if callable(name):
            return self.define_elementwise(edges=edges, **definition)(name)

        def define(function: Callable[..., Any]) -> Callable[..., Any]:
            title = name or function.__name__
            return self._add_op(
                elementwise_op(title, function, formula or function, edges, {**definition})
            )

        return define

    def _add_op(self, op: Op) -> Callable[..., Any]:
        if not (loading.get() or op.origin.is_within("opreg")):
            self.dispatcher.load_ops()  # so that a clash is blamed on this one
        return self.dispatcher.add_op(op)

    def register_kernel(
        self,
        op: str | Callable[..., Any],
        backend: str,
        layout: str | Iterable[str] = "PLAIN",
        dtypes: Iterable[Any] | None = None,
        *,
        name: str | None = None,
        priority: int = 0,
        supports: Callable[..., str | None] | None = None,
        args: ArgRule | None = None,
        prepares: bool = False,
        deterministic: bool = True,
        capturable: bool = False,
        params: Params | None = None,
    ) -> Callable[[F], F]:
        """Decorate `kernel(ctx, *inputs, **attrs)` to register it. `dtypes` defaults to the op's.

        With `prepares`, the function gets specs, once per plan, and returns `run(ctx, *inputs)`
        or raises `Declined`. `params` lists the values that `tune` tries for each of `ctx.params`.
        """

        def register(function: F) -> F:
            origin = Origin.of(function)
            is_ours = isinstance(op, str) and origin.is_within("opreg")
            definition = self.dispatcher.op(f"opreg::{op}" if is_ours else op)
            kernels = make_kernels(
                definition,
                function,
                backend=self._kernel_backend(backend, origin),
                layout=layout,
                dtypes=dtypes,
                name=name,
                priority=priority,
                supports=supports,
                args=args,
                prepares=prepares,
                deterministic=deterministic,
                capturable=capturable,
                params=params,
            )
            self.dispatcher.catalog.add_kernels(definition.key, kernels)
            if not loading.get():
                self.dispatcher.invalidate()
            return function

        return register

    def register_pattern(
        self,
        find: Callable[..., Any],
        *,
        supports: Callable[..., str | None] | None = None,
        priority: int = 0,
    ) -> Callable[[F], F]:
        """Decorate what graphs get in place of the ops that `find(call, *inputs, **attrs)` calls.

        The decorated function has the same parameters. So has `supports`, less `call`: it sees
        specs, and returns None or why it declines.
        """
        from opreg.op.pattern import Pattern

        if not callable(find):
            raise RegistrationError(f"expected a function that calls the ops to find, got {find!r}")

        def register(replace: F) -> F:
            pattern = Pattern(find, replace, supports, priority, Origin.of(replace))
            if not loading.get():
                from opreg.graph.templates import check

                self.dispatcher.load_ops()
                check(pattern, self.dispatcher.catalog)
                self.dispatcher.invalidate()
            self.dispatcher.catalog.add_pattern(pattern)
            return replace

        return register

    def register_backend(self, backend: B, name: str | None = None) -> B:
        """Add a subclass of `Backend`, or an instance. Also works as a class decorator."""
        self.dispatcher.backends.register(backend, name, self.dispatcher.config)
        self.dispatcher.invalidate()
        return backend

    def dispatch(self, op: str, /, *inputs: Any, **attrs: Any) -> Any:
        """Call an op by its name. It takes `backend=` and `kernel=`, as the op's function does."""
        return self.dispatcher.dispatch(op, *inputs, **attrs)

    def tensor(self, values: Any, device: str | None = None, *form: Any, **named: Any) -> Tensor:
        """As `opreg.tensor`, with the devices of this registry's backends."""
        return tensor(
            values, device and self.dispatcher.scope().find_device(device), *form, **named
        )

    def constant(self, values: Any, device: str | None = None, *form: Any, **named: Any) -> Tensor:
        """As `opreg.constant`, with the devices of this registry's backends."""
        return constant(
            values, device and self.dispatcher.scope().find_device(device), *form, **named
        )

    def explain(self, op: str | Callable[..., Any], /, *inputs: Any, **attrs: Any) -> Explanation:
        """Say which kernel a call would run and why, without running it. Inputs may be specs."""
        from opreg.dispatching.explanation import Explanation

        definition = self.dispatcher.op(op)
        arguments = definition.arguments(*inputs, **attrs)
        return Explanation(self.dispatcher.select(definition, *arguments))

    @staticmethod
    def trace() -> AbstractContextManager[Trace]:
        """Record every op that this thread or task runs, in any registry, waiting for devices."""
        from opreg.tools.tracing import trace

        return trace()

    def kernels(self, op: str | None = None, backend: str | None = None) -> list[Kernel]:
        """The registered kernels. A backend that cannot run here has loaded none of its own."""
        return self.dispatcher.kernels(op, backend)

    def capture(
        self, function: Callable[..., Any] | None = None, *, optimize: bool = False
    ) -> Callable[..., Any]:
        """Record the ops of `function` once per input signature, and replay them without dispatch.

        It takes and returns arrays in any nesting of tuples, lists and dicts. Its other arguments
        are part of the signature, and its Python code runs only while it is recorded. With
        `optimize`, the ops are rewritten and fused as a model's are, which changes their rounding.
        """
        from opreg.capturing import Captured

        if function is None:
            return partial(self.capture, optimize=optimize)
        return Captured(self.dispatcher, function, optimize=optimize)

    def load(self, path: str | os.PathLike[str], backend: str | None = None) -> Model:
        """Read an ONNX file, or a Paddle folder or program, as a function of arrays."""
        from opreg.runtime.model import load

        return load(self.dispatcher, path, backend)

    def quantize(
        self,
        model: Callable[..., Any],
        samples: Iterable[Any] | None = None,
        *,
        mode: Mode = "static",
        calibration: Method = "mse",
        percentile: float = 99.999,
        symmetric: bool = False,
        bits: int = 8,
        block_size: int | None = None,
        keep_float: Iterable[str] = (),
        recipe: str | os.PathLike[str] | None = None,
    ) -> QuantizedModel:
        """A loaded, captured or compiled model in int8. A sample is the arguments of one call.

        The mode "static" calibrates on the samples, "dynamic" measures the input of each linear
        layer in every call, and "weights" keeps activations in float, with weights of 8 or 4
        `bits`. A `recipe` that was saved earlier takes the place of these settings and the samples.
        """
        from opreg.quantization.model import quantize
        from opreg.quantization.recipe import Recipe
        from opreg.tools.models import for_inference

        model = for_inference(self, model)
        if recipe is not None:
            return quantize(model, samples, Recipe.read(recipe), keep_float, None)
        kept = self.dispatcher.loaded_scope().config.settings.quantization.keep_float
        settings = Recipe.of(mode, bits, block_size, symmetric, kept)
        return quantize(model, samples, settings, keep_float, (calibration, percentile))

    def compare(
        self,
        model: Callable[..., Any],
        /,
        *args: Any,
        backends: Sequence[str],
        tolerances: Tolerances | None = None,
        **kwargs: Any,
    ) -> Comparison:
        """Run each op of a model on two backends, from the same inputs.

        `args` and `kwargs` are the model's.
        """
        from opreg.tools.comparing import compare
        from opreg.tools.models import unpinned

        return compare(*self._bound(unpinned(model), args, kwargs), backends, tolerances)

    def record(self, model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Workload:
        """Run a model, and keep its distinct calls as samples for `check_kernel` and `bench`."""
        from opreg.tools.workload import record

        return record(self._bound(model, args, kwargs)[1])

    def coverage(
        self, model: Callable[..., Any], /, *args: Any, backend: str, **kwargs: Any
    ) -> Coverage:
        """Rank the kernels that `backend` lacks for a model, by the time that they would save."""
        from opreg.tools.bringup import coverage
        from opreg.tools.models import unpinned

        return coverage(*self._bound(unpinned(model), args, kwargs), backend)

    def profile(self, model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
        """Time a model's kernels, conversions and transfers, against the machine's peaks."""
        from opreg.tools.profiling.measuring import profile

        return profile(*self._bound(model, args, kwargs))

    def bench(self, op: str | Callable[..., Any], /, *inputs: Any, **attrs: Any) -> Timings:
        """Check and time every kernel that accepts a call; `backend=` and `kernel=` narrow that."""
        from opreg.dispatching.plan import Plan
        from opreg.tools.tuning.bench import bench

        def measure(op: Op, inputs: Any, attrs: Any, backend: Any, kernel: Any) -> Timings:
            operands = op.flatten(inputs)
            default = Plan(
                self.dispatcher,
                self.dispatcher.select(op, inputs, attrs, backend, kernel),
                operands,
            )
            return bench(default, operands, backend, kernel)

        with observers.unobserved():
            return self.dispatcher.op(op).bind(measure)(*inputs, **attrs)

    def tune(
        self,
        model: Callable[..., Any],
        /,
        *args: Any,
        save: str | os.PathLike[str] | None = None,
        progress: Callable[[str], None] | None = None,
        **kwargs: Any,
    ) -> Tuning:
        """Find the fastest right kernel for every call that a model makes.

        `args` and `kwargs` are the model's. Nothing changes until the result is loaded, with
        `load_config(save)`.
        """
        from opreg.tools.tuning.tune import tune

        tuning = tune(*self._bound(model, args, kwargs), progress)
        if save is not None:
            tuning.save(save)
        return tuning

    def load_config(self, path: str | os.PathLike[str]) -> None:
        """Lay a YAML file over the configuration. Loading a file again replaces what it said."""
        self.dispatcher.load_config(path)

    def use(self, backend: str) -> AbstractContextManager[None]:
        """Send this thread's or task's calls to `backend`, unless they name another."""
        return self.dispatcher.use(backend)

    def options(self, **settings: Any) -> AbstractContextManager[None]:
        """Lay keys of registry.yaml over the configuration, for this thread or task."""
        return self.dispatcher.options(**settings)

    def _bound(
        self, model: Callable[..., Any], args: Any, kwargs: Any
    ) -> tuple[Dispatcher, Callable[[], Any]]:
        from opreg.tools.models import bound_model, owner

        return owner(self.dispatcher, model), bound_model(self, model, args, kwargs)

    def _kernel_backend(self, backend: str, origin: Origin) -> str:
        try:
            name = self.dispatcher.scope().resolve(backend)[0]
        except UnknownNameError:
            from difflib import get_close_matches

            names = self.dispatcher.scope().backend_names
            if origin.importing in ("__main__", "") or get_close_matches(backend, names, 1, 0.87):
                raise
            return backend.lower()  # a library may bring its kernels before its backend is named
        if name == "auto":
            raise RegistrationError("expected the backend of a kernel, such as 'cpu', got 'auto'")
        return name


class DefaultRegistry(Registry):
    """The registry behind the module's functions."""

    dispatcher: DefaultDispatcher

    def __init__(self) -> None:
        self.dispatcher = DefaultDispatcher(_searched)

    def __reduce__(self) -> tuple[Any, ...]:
        from pkgutil import resolve_name

        return resolve_name, ("opreg:_default",)  # so `opreg.dispatch` can go to a worker


def _check_keywords(definition: Definition) -> None:
    for keyword in definition.keys() - Definition.__annotations__:
        raise RegistrationError(unknown("keyword", keyword, Definition.__annotations__))


def _searched(default: Plan, operands: Sequence[Any]) -> Plan:
    from opreg.tools.tuning.autotuning import searched

    return searched(default, operands)


default_registry = DefaultRegistry()
default_dispatcher = default_registry.dispatcher
