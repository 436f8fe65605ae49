"""registry.yaml: files as people save them, and mistakes as people make them."""

import numpy as np
import pytest
from processes import run_python

import opreg

X = np.ones((1, 16, 2, 2), "f")
CLEAN = """\
version: 1
default_backend: cpu
backends:
  xpu:
    options: {precision: int8}
kernels:
  - {op: relu, backend: cpu, layout: nChw8c, dtypes: [float32], priority: 5,
     impl: "config_kernels:doubled"}
"""


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("cpu", "CPU").replace("xpu", "Xpu").replace("int8", "INT8").encode(),
        CLEAN.replace("nChw8c", "nchw8C").replace("float32", "Float32").encode(),
        f"---\n# réglages\n{CLEAN}rules:\nauto:\n".replace(
            "backends:", "backends:\n  cpu:"
        ).encode(),
    ],
)
def test_a_file_reads_alike_however_it_was_saved(registry, configure, saved):
    configure(saved)
    out = registry.dispatch("relu", X)
    assert (out.layout, out.numpy().max()) == ("nChw8c", 2)
    assert registry.dispatcher.scope().target("xpu").options.precision == "int8"


@pytest.mark.parametrize("text", ["", "\n", "# nothing\n", "---\n", "backends:\n", "{}"])
def test_an_empty_file_changes_nothing(registry, configure, text):
    configure(text)
    assert registry.dispatcher.config.settings == opreg.Registry().dispatcher.config.settings


def test_overlays_merge_and_a_reload_replaces(registry, configure):
    configure("{rules: [{op: relu, backend: cpu}], backends: {MKLDNN: {fallback: []}}}", "a.yaml")
    configure("rules: [{op: relu, backend: reference}]", "b.yaml")
    assert registry.explain("relu", X).kernel.backend == "reference"
    entry = registry.dispatcher.config.entry("onednn")
    assert (entry.fallback, entry.aliases) == ([], ["mkldnn"])
    configure("", "b.yaml")
    assert registry.explain("relu", X).kernel.backend == "cpu"


LAUGHS = "a0: &a0 [x, x]\n" + "".join(
    f"a{i + 1}: &a{i + 1} [{', '.join([f'*a{i}'] * 9)}]\n" for i in range(9)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version: 1\nfallbak: warn", r"user.yaml:2: fallbak: .*did you mean 'fallback'"),
        ("fallback: eror", "did you mean 'error'"),
        ("fallback: off", "unknown value False"),
        ("version: 2", "version: unknown value 2"),
        ("deterministic: maybe", "deterministic: Expected `bool`, got `str`"),
        ("- a\n- b", "top level: Expected `object`"),
        ("fallback: warn\nfallback: error", r":2: duplicate key 'fallback', first on line 1"),
        ("backends:\n\tcpu: {}", r":2: .*not tabs"),
        ("rules: [{op: relu, when: {x: [*, 3]}}]", "in quotes"),
        ("backends: {cpu: {}, CPU: {deny: []}}", "given twice"),
        ("backends:\n  cpu:\n    fallback: [mkldnn]", r":3: backends.cpu.fallback: .*cycle"),
        ("backends: {onednn: {options: {layout: nChw61c}}}", "did you mean 'nChw16c'"),
        ("backends: {onednn: {options: {layuot: NHWC}}}", "did you mean 'layout'"),
        ("rules:\n  - {op: relu}", r":2: rules\[0\]: expected a backend"),
        ("rules:\n  - {backend: cpu}", "missing required field `op`"),
        ("kernels: [{op: relu, backend: cpu, impl: 'os.system(1)'}]", r"kernels\[0\].impl"),
        ("{deterministic: true, exhaustive_search: true}", "together with deterministic"),
        ("fallback: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
        ("default_backend: 2026-13-01", "cannot read this value"),
        ("a: 1\n---\nb: 2", "single document"),
        (b"fallback: caf\xe9", "expected UTF-8"),
        pytest.param("a: " + "[" * 5000, "deeper than", id="deep"),
        pytest.param("a: &a [*a]", "deeper than", id="recursive"),
        pytest.param("a: &a 1\nb: [" + "*a, " * 200 + "]", "aliases", id="aliases"),
        pytest.param(LAUGHS, "more than 100000 values", id="laughs"),
        pytest.param("#" * 2**21, "larger than", id="large"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(registry, configure, text, message):
    before = registry.dispatcher.config
    with pytest.raises(opreg.ConfigError, match=message) as caught:
        configure(text)
    assert "user.yaml" in str(caught.value)
    assert registry.dispatcher.config is before


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("default_backend: cpuu", r":1: default_backend: .*did you mean 'cpu'"),
        ("rules: [{op: relu, backend: cpuu}]", r"rules\[0\].backend: .*did you mean"),
        ("rules: [{op: relu, kernel: nope}]", r"rules\[0\].kernel: unknown relu kernel"),
        ("rules: [{op: relu, when: {y: [1]}, backend: cpu}]", "unknown argument of relu"),
        ("rules: [{op: relu, when: {x: big}, backend: cpu}]", "expected a shape"),
        ("kernels: [{op: relu, backend: cpu, impl: 'no_such:f'}]", r"impl: No module named"),
        ("kernels: [{op: relu, backend: cpu, impl: 'os:getcwd'}]", r"kernels\[0\]: .*\(ctx, x\)"),
    ],
)
def test_a_name_that_may_come_later_is_checked_on_first_use(registry, configure, text, message):
    configure(text)
    with pytest.raises(opreg.ConfigError, match=message):
        registry.dispatch("relu", X)


def test_numbers_wildcards_and_modules_of_ops(registry, configure):
    configure("""
        ops: [config_kernels]
        rules:
          - {op: leaky_relu, when: {negative_slope: 1e-2}, backend: reference}
          - {op: pool2d, when: {kernel_size: ["*", 1]}, backend: reference}
    """)
    assert registry.explain("leaky_relu", X).kernel.backend == "reference"
    assert registry.explain("pool2d", X, (2, 1)).kernel.backend == "reference"
    assert registry.explain("pool2d", X, (1, 2)).kernel.backend != "reference"


def test_a_missing_file_and_a_bad_option(registry, tmp_path):
    for path in (tmp_path / "none.yaml", tmp_path):
        with pytest.raises(opreg.ConfigError, match=tmp_path.name):
            registry.load_config(path)
    with (
        pytest.raises(opreg.ConfigError, match="did you mean 'fallback'"),
        registry.options(fallbak="x"),
    ):
        pass


def test_the_environment_names_a_file_but_the_current_folder_is_never_searched(tmp_path):
    (tmp_path / "registry.yaml").write_text("default_backend: reference")
    code = f"""
        import os, opreg
        os.chdir({str(tmp_path)!r})
        print(opreg.explain("relu", [1.0]).kernel.backend)
    """
    assert run_python(code) == "cpu\n"
    assert run_python(code, OPREG_CONFIG=str(tmp_path / "registry.yaml")) == "reference\n"
