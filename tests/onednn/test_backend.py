"""Layouts that last, constants that are packed once, and the library's set-up."""

import shutil

import numpy as np
import pytest
from processes import run, run_python

import opreg
from opreg import ops
from opreg.backends.onednn.library import Library
from opreg.ops.sampling import values
from opreg.testing import assert_close


def network(x, filter, statistic):
    y = ops.fused_conv2d(x, filter, statistic, paddings=1, activation="relu")
    y = ops.batch_norm(ops.conv2d(y, filter, paddings=1), statistic, statistic)
    y = ops.sigmoid(y + y * ops.pool2d(y, 1, global_pooling=True, pooling_type="avg"))
    y = ops.conv2d_transpose(ops.pool2d(y, 2, 2), filter, strides=2)
    return ops.softmax(ops.concat([y, y], axis=1), axis=1)


def test_activations_stay_in_the_librarys_layout(layout):
    rng = np.random.default_rng(0)
    inputs = (
        values(rng, "f", 2, 16, 8, 8),
        opreg.constant(values(rng, "f", 16, 16, 3, 3) / 12),
        opreg.constant(rng.uniform(1, 2, 16).astype("f")),
    )
    with opreg.use("reference"):
        want = network(*inputs)
    with opreg.use("onednn"), opreg.trace() as trace:
        got = network(*inputs)
    assert [step.argument for step in trace.transforms if step.kind == "layout"] == ["input"]
    assert got.layout == layout or (layout == "auto" and got.layout != "PLAIN")
    assert {call.layout for call in trace.calls} == {got.layout}
    assert_close(got, want)


def test_a_constant_is_packed_once_for_all_batch_sizes(layout):
    filter = opreg.constant(np.ones((32, 32, 3, 3), "f"))
    with opreg.trace() as trace:
        for batch in (1, 1, 2):
            ops.conv2d(np.ones((batch, 32, 9, 9), "f"), filter, backend="onednn")
    assert sum(step.argument == "filter" for step in trace.transforms) == 1


def test_bfloat16_mode_rounds_its_inputs_and_sums_in_float32(layout):
    x, filter = np.full((1, 300, 1, 1), 1.001, "f"), np.ones((300, 1, 1, 1), "f")
    mode = {"mkldnn_data_type": "bfloat16", "backend": "onednn"}
    exact = ops.conv2d_transpose(x, filter, np.float32([1.001]), force_fp32_output=True, **mode)
    assert (exact.dtype, float(exact)) == (np.float32, 301)
    rounded = ops.conv2d_transpose(x, filter, np.float32([1.001]), **mode)
    assert (rounded.dtype, float(rounded)) == (opreg.bfloat16, 300)


def test_a_dtype_that_it_lacks_falls_back_to_cpu_with_a_warning():
    with pytest.warns(opreg.FallbackWarning, match="float64.*onednn to cpu"):
        assert opreg.Registry().dispatch("relu", [-1.0, 2.0], backend="onednn").numpy()[1] == 2


def test_a_missing_library_is_explained_and_auto_does_without(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text("backends: {onednn: {options: {library: /no/such/libdnnl.so}}}")
    code = """
        import numpy as np, opreg
        print(opreg.explain("relu", np.ones(2, "f")).kernel.backend)
        try:
            opreg.dispatch("relu", np.ones(2, "f"), backend="mkldnn")
        except opreg.BackendUnavailableError as error:
            print(error)
    """
    chosen, message = run_python(code, OPREG_CONFIG=str(config)).splitlines()
    assert chosen == "cpu"
    assert "cannot load /no/such/libdnnl.so" in message


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_build_for_sycl_is_refused(tmp_path):
    source, library = tmp_path / "sycl.c", tmp_path / "libsycl_dnnl.so"
    source.write_text("""
        struct { int number[3]; char *hash; unsigned cpu, gpu; } v = {3, 13, 0, 0, 512, 512};
        void *dnnl_version(void) { return &v; }
    """)
    run("cc", "-shared", "-fPIC", "-o", library, source)
    with pytest.raises(opreg.BackendUnavailableError, match=r"for OpenMP.*got one for SYCL"):
        Library().load(str(library))


@pytest.mark.parametrize("isa", ["SSE41", "AVX2"])
def test_older_instruction_sets(isa):
    code = """
        from opreg.testing import check_kernel
        print(check_kernel("fused_conv2d", "onednn", effort="quick"))
    """
    assert int(run_python(code, ONEDNN_MAX_CPU_ISA=isa)) > 50


def test_a_constant_residual_is_packed_once_in_a_large_batch(layout):
    x, filter = np.ones((8, 32, 64, 64), "f"), opreg.constant(np.ones((32, 32, 1, 1), "f"))
    residual = opreg.constant(x)
    ops.fused_conv2d(x, filter, None, residual, backend="onednn")
    with opreg.trace() as trace:
        ops.fused_conv2d(x, filter, None, residual, backend="onednn")
    assert {step.argument for step in trace.transforms} == {"input"}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("is_constant", [True, False])
def test_a_replay_gives_the_bits_of_plain_dispatch(layout, dtype, is_constant, rng):
    weights = values(rng, dtype, 16, 16, 3, 3), rng.uniform(1, 2, 16).astype("f")
    filter, statistic = map(opreg.constant, weights) if is_constant else weights

    def model(x):
        y = ops.fused_conv2d(ops.relu(x), filter, statistic, paddings=1)
        y = ops.fused_conv2d(y, filter, None, y, paddings=1, activation="tanh")
        return network(y, filter, statistic)

    captured, always = opreg.capture(model), {"onednn": {"options": {"winograd": "always"}}}
    with opreg.use("onednn"), opreg.options(backends=always):
        for turn in range(6):
            x = values(rng, dtype, 2, 16, 12, 12)
            x[0, 0, 0, 0] = np.inf if turn in (1, 3) else 0
            weights[0][0, 0] *= -1
            assert captured(x).numpy().tobytes() == model(x).numpy().tobytes()
