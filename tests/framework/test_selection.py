"""Which kernel runs, why, and what happens when none fits."""

import asyncio
import json
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from toy_device import add_toy_backend

import opreg
from opreg.ops.sampling import values
from opreg.testing import assert_close

X = np.ones((1, 3, 4, 4), "f")
FILTER = np.ones((2, 3, 1, 1), "f")


def add_relu(registry, name, backend="cpu", **properties):
    registry.register_kernel("relu", backend, name=name, **properties)(lambda ctx, x: abs(x))


def ran(registry, op, *inputs, **attrs):
    with opreg.trace() as trace:
        registry.dispatch(op, *inputs, **attrs)
    return [(call.op, call.backend, call.kernel) for call in trace.calls]


def backend_of(registry, **choice):
    return ran(registry, "relu", X, **choice)[0][1]


def test_precedence_of_backends(registry, configure):
    configure("default_backend: CPU")
    assert backend_of(registry) == "cpu"
    configure("rules: [{op: relu, backend: reference}]", "rules.yaml")
    assert backend_of(registry) == "reference"
    with registry.use("Xpu"):
        assert backend_of(registry) == "xpu"
        assert backend_of(registry, backend="cpu") == "cpu"


def test_order_within_a_backend(registry, configure):
    add_relu(registry, "blocked", layout="nChw8c", priority=5)
    add_relu(registry, "plain", priority=5)
    add_relu(registry, "low", priority=1)
    add_relu(registry, "picky", priority=9, supports=lambda ctx, x: "wants more")
    explanation = registry.explain("relu", X, backend="cpu")
    reasons = {kernel.name: reason for kernel, reason in explanation.rejected}
    assert explanation.kernel.name == "plain"
    assert reasons["picky"] == "wants more"
    assert "more conversions" in reasons["blocked"]
    assert "priority 1" in reasons["low"]
    assert registry.explain("relu", opreg.tensor(X, layout="nChw8c")).kernel.name == "blocked"
    configure("rules: [{op: relu, kernel: low}]")
    assert ran(registry, "relu", X) == [("relu", "cpu", "low")]
    assert ran(registry, "relu", X, kernel="blocked") == [("relu", "cpu", "blocked")]
    configure("rules: [{op: relu, backend: cpu, kernel: picky}]")
    assert ran(registry, "relu", X) == [("relu", "cpu", "plain")]
    with pytest.raises(NotImplementedError, match="wants more"):
        registry.dispatch("relu", X, kernel="picky")
    with pytest.raises(NotImplementedError, match="did you mean 'plain'"):
        registry.dispatch("relu", X, kernel="plian")


def test_a_rule_matches_shapes_dtypes_and_attributes_in_any_spelling(registry, configure):
    configure("""
        rules:
          - op: conv2d
            when: {input: ["*", 3, 4, 4], strides: 2, dtype: FLOAT32}
            backend: reference
          - {op: conv2d, backend: cpu}
    """)

    def chosen(x=X, filter=FILTER, **attrs):
        return registry.explain("conv2d", x, filter, **attrs).kernel.backend

    assert chosen(strides=[2, 2]) == chosen(np.ones((5, 3, 4, 4), "f"), strides=2) == "reference"
    assert chosen() == chosen(X[..., :3], strides=2) == "cpu"
    assert chosen(X.astype("d"), FILTER.astype("d"), strides=2) == "cpu"


def test_explain_accounts_for_users_kernels_and_rules_that_were_not_used(registry, configure):
    add_relu(registry, "elsewhere")
    add_relu(registry, "picky", "xpu", supports=lambda ctx, x: "wants more")
    configure("""\
        rules:
          - {op: relu, when: {x: [1, 4, 4, 4]}, backend: cpu}
          - {op: relu, kernel: picky}
    """)
    text = str(registry.explain("relu", X, backend="xpu"))
    assert "elsewhere" in text
    assert "user.yaml:2: rules[0] does not match: x is [1, 3, 4, 4], not [1, 4, 4, 4]" in text
    assert "user.yaml:3: rules[1] pins picky (xpu, PLAIN), which declines" in text


def test_deterministic_passes_over_kernels_that_are_not(registry):
    add_relu(registry, "racy", priority=9, deterministic=False)
    assert ran(registry, "relu", X)[0][2] == "racy"
    with registry.options(deterministic=True):
        assert ran(registry, "relu", X)[0][2] != "racy"


@pytest.mark.parametrize("backend", [None, "cpu"])
def test_fusion_never_hides_a_users_kernel(registry, rng, backend):
    inputs = X, FILTER, values(rng, "f", 2), values(rng, "f", 1, 2, 4, 4)
    attrs = {"activation": "tanh", "backend": backend}
    assert len(ran(registry, "fused_conv2d", *inputs, **attrs)) == 1

    def pointwise_only(ctx, input, filter, **attrs):
        return None if filter.shape[2:] == (1, 1) else "is for 1x1 filters"

    @registry.register_kernel("conv2d", "cpu", priority=9, supports=pointwise_only)
    def mine(ctx, input, filter, **attrs):
        return np.einsum("nchw,oc->nohw", input, filter[:, :, 0, 0])

    assert ran(registry, "fused_conv2d", *inputs, **attrs)[0] == ("conv2d", "cpu", "mine")
    want = opreg.dispatch("fused_conv2d", *inputs, activation="tanh", backend="reference")
    assert_close(registry.dispatch("fused_conv2d", *inputs, **attrs), want)
    assert len(ran(registry, "fused_conv2d", X, np.ones((2, 3, 3, 3), "f"), **attrs)) == 1


def test_a_decomposition_comes_before_the_fallback(registry):
    add_toy_backend(registry)

    @registry.register_kernel("matmul", "toy", dtypes=["float32"])
    def product(ctx, x, y, **attrs):
        return type(x)(x.memory @ y.memory)

    calls = ran(
        registry,
        "linear",
        np.eye(2, dtype="f"),
        np.eye(2, dtype="f"),
        X[0, 0, 0, :2],
        backend="toy",
    )
    assert [call[:2] for call in calls] == [("matmul", "toy"), ("add", "toy")]


def test_denying_a_fused_op_leaves_its_decomposition(registry):
    with registry.options(backends={"cpu": {"deny": ["fused_conv2d"]}}):
        calls = ran(registry, "fused_conv2d", X, FILTER, activation="relu", backend="cpu")
    assert [call[:2] for call in calls] == [("conv2d", "cpu"), ("relu", "cpu")]


def test_a_fallback_warns_once_is_always_traced_and_returns_to_the_device(registry):
    add_toy_backend(registry)
    with warnings.catch_warnings(record=True, action="always") as caught, opreg.trace() as trace:
        results = [registry.dispatch("relu", x, backend="toy") for x in (X, X, X[0])]
    (warning,) = caught
    assert (warning.category, warning.filename) == (opreg.FallbackWarning, __file__)
    assert [(f.op, f.backend, f.used) for f in trace.fallbacks] == [("relu", "toy", "cpu")] * 3
    assert "toy has no relu kernel" in trace.fallbacks[0].reason
    assert {result.device for result in results} == {"toy"}


def test_fallback_policies(registry, configure):
    add_toy_backend(registry)
    on_toy = opreg.tensor(X, device=registry.dispatch("tanh", X, backend="toy").device)
    assert registry.dispatch("relu", on_toy).device == "toy"  # auto never warns
    with registry.options(fallback="allow"):
        registry.dispatch("relu", X, backend="toy")
    configure("{fallback: error, backends: {toy: {deny: [tanh]}}}")
    with pytest.raises(opreg.KernelNotFoundError, match="denies tanh on toy"):
        registry.dispatch("tanh", X, backend="toy")


def test_host_inputs_follow_the_others_and_two_accelerators_clash(registry):
    toy = add_toy_backend(registry)
    add_toy_backend(registry, "other")
    here, there = (registry.dispatch("tanh", X, backend=name) for name in ("toy", "other"))
    assert (registry.dispatch("add", X, here).device, toy.counts["out"]) == ("toy", 0)
    with pytest.raises(ValueError, match="one device"):
        registry.dispatch("add", here, there)
    assert registry.dispatch("tanh", here, backend="other").device == "other"


def test_a_kernels_exception_is_not_a_reason_to_fall_back(registry):
    @registry.register_kernel("relu", "cpu", priority=9)
    def broken(ctx, x):
        raise NotImplementedError("mine")

    with pytest.raises(NotImplementedError, match=r"^mine$"):
        registry.dispatch("relu", X)


def test_the_error_gives_the_key_the_reasons_and_what_exists():
    with pytest.raises(opreg.KernelNotFoundError) as caught:
        opreg.dispatch("top_pool", X.astype("e"), backend="cpu")
    message = str(caught.value)
    assert "(top_pool, cpu, NCHW, float16)" in message
    assert "not float16" in message
    assert "(top_pool, reference, PLAIN, float32 float64)" in message


def test_an_unavailable_backend_says_why(registry):
    class Absent(opreg.Backend):
        def unavailable(self, options):
            return "no card was found; plug one in"

    registry.register_backend(Absent, "npu")
    with pytest.raises(opreg.BackendUnavailableError, match="plug one in"):
        registry.dispatch("relu", X, backend="npu")
    assert registry.kernels(backend="npu") == []


@pytest.mark.parametrize("backend", ["", "cpu:x", "cpu:3", "nope", 3])
def test_a_bad_backend_string(backend):
    with pytest.raises(opreg.OpregError):
        opreg.dispatch("relu", X, backend=backend)


def test_use_is_local_to_the_thread_and_the_task(registry):
    async def task(backend):
        with registry.use(backend):
            await asyncio.sleep(0)
            return backend_of(registry)

    async def both():
        return await asyncio.gather(task("cpu"), task("reference"))

    assert asyncio.run(both()) == ["cpu", "reference"]
    with registry.use("reference"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(backend_of, registry).result() != "reference"


def test_check_nan_inf_names_the_op_that_meets_or_makes_one():
    with opreg.options(check_nan_inf=True):
        with pytest.raises(opreg.NonFiniteError, match=r"\[relu\].*given"):
            opreg.dispatch("relu", X * np.nan)
        with pytest.raises(opreg.NonFiniteError, match=r"\[divide\].*made"):
            opreg.dispatch("divide", X, 0)


def test_explanations_and_traces_print_and_save(registry, tmp_path):
    add_relu(registry, "[bold]mine", layout="nChw16c", priority=9)
    text = str(
        registry.explain("relu", opreg.Spec(X.shape, X.dtype).in_layout(opreg.tensor(X).layout))
    )
    assert "[bold]mine" in text
    assert "x: NCHW -> nChw16c (1024 bytes)" in text
    with opreg.trace() as trace:
        registry.dispatch("relu", X)
    assert "NCHW -> nChw16c" in str(trace)
    assert trace.transforms[0].bytes == 1024
    trace.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [(event["cat"], event["dur"] > 0) for event in events] == [
        ("transform", True),
        ("kernel", True),
    ]
