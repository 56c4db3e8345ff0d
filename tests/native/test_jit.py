import llvmlite.binding as llvm
import pytest

from envwire.native import jit

MULTIPLY = """
define <2 x i64> @multiply(<2 x i64> %a, <2 x i64> %b) {
  %product = mul <2 x i64> %a, %b
  ret <2 x i64> %product
}
"""


@pytest.mark.parametrize("features", [{}, {"neon": True}, {"sve": True, "sve2": True}])
@pytest.mark.parametrize("cpu", ["neoverse-v1", "neoverse-v2"])
def test_no_sve_is_emitted_on_arm64(cpu, features, monkeypatch):
    def uses_sve(*host):
        return "z0.d" in jit._machine(*host).emit_assembly(llvm.parse_assembly(MULTIPLY))

    triple = "aarch64-unknown-linux-gnu"
    monkeypatch.setattr(llvm, "get_process_triple", lambda: triple)
    monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: cpu)
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: llvm.FeatureMap(features))
    assert uses_sve(triple, cpu, "")
    assert not uses_sve(*jit._host.__wrapped__())
