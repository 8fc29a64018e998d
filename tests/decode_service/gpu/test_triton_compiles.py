import json
import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize("capability", [80, 90])
def test_triton_compiles_every_kernel_in_the_shapes_of_llama_8b(capability):
    command = [sys.executable, "-m", "tests.decode_service.gpu.compiling", str(capability)]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    names = {"_add_and_normalize", "_gated_silu", "_rotate_and_store", "_attend", "_merge", "_sample"}
    assert {kernel["name"] for kernel in kernels} == names
    # The smaller cards of these generations have 99 KiB of shared memory for a block.
    assert all(kernel["cubin"] and kernel["shared"] <= 99 << 10 for kernel in kernels)
