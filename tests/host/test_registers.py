"""A product's sums stay in registers, also on processors that are not at hand."""

import inspect
import platform
import re

import pytest
from llvmlite import binding

from opreg.backends.host.epilogue import NO_EPILOGUE
from opreg.backends.host.tiled import product, rows
from opreg.codegen import Code, machine

AVX2 = "+avx,+avx2,+fma"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 assembly")
@pytest.mark.parametrize("kind", [rows.Rows, rows.Taps])
@pytest.mark.parametrize(
    ("cpu", "features", "tile"),
    [("sapphirerapids", f"{AVX2},+avx512f,+avx512vl", (6, 4)), ("znver3", AVX2, (4, 3))],
)
def test_the_innermost_loop_spills_no_vector(cpu, features, tile, kind, monkeypatch):
    monkeypatch.setattr(machine, "host", lambda: (cpu, features))
    inspect.unwrap(product._product)(code := Code(), *tile, kind, NO_EPILOGUE)
    target = machine._llvm().Target.from_default_triple().create_target_machine(cpu, features)
    monkeypatch.setattr(binding.TargetMachine, "emit_object", binding.TargetMachine.emit_assembly)
    blocks = machine._compiled(code.finish(), target).split("\n.LBB")
    (loop,) = [block for block in blocks if block.count("vfmadd") == 4 * tile[0] * tile[1]]
    assert not re.findall(r".*[yz]mm.*\(%rsp\).*|.*\(%rsp\).*[yz]mm.*", loop)
