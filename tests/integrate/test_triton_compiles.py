"""The interpreter accepts code that the compiler does not, and compiling needs no GPU."""

import os
import subprocess
import sys

import pytest

# A process of its own, because Triton reads TRITON_INTERPRET when it is imported.
COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from sde_sim.integrate.backends.triton_kernel import OPTIONS, advance

for dtype in ("fp32", "fp64"):
    constants = {"BLOCK": 256, "FAST": dtype == "fp32"}
    signature = dict.fromkeys(advance.arg_names, "i32") | dict.fromkeys(constants, "constexpr")
    signature |= {"coefficients": "*fp64", "exact": "*fp64", "working": f"*{dtype}", "counters": "*i64"}
    source = triton.compiler.ASTSource(advance, signature, constants)
    print(triton.compile(source, GPUTarget("cuda", 90, 32), OPTIONS).asm["cubin"][1:4].decode())
"""


@pytest.mark.validation
def test_the_fused_kernel_compiles_to_machine_code_for_an_h100(tmp_path):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", COMPILE], env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["ELF", "ELF"], done.stderr
