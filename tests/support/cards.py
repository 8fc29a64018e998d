"""NVIDIA's cards, and the Triton kernels compiled for one that need not be there."""

import json
import os
import subprocess
import sys

from decode_service.kernels.gpu.shapes import Card

CARDS = {
    "T4": Card(40, 75, 64 << 10),
    "A100": Card(108, 80, 163 << 10),
    "A10": Card(72, 86, 99 << 10),
    "L4": Card(58, 89, 99 << 10),
    "H100": Card(132, 90, 227 << 10),
}


def most_shared_bytes(card, model, dtype):
    """Compile every kernel, and return the shared memory of the one that needs most."""
    command = [sys.executable, "-m", "tests.decode_service.kernels.compiling", card, model, dtype]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    names = "_add_and_normalize _act_and_mul _rotate_and_store _attend_tile _attend _merge _penalize _summarize _choose"
    names += " _multiply_groups" + " _round_rows _rescale" * (CARDS[card].capability >= 89)
    names += " _convolve _delta_rule" * (model == "llama")
    assert {kernel["name"] for kernel in kernels if kernel["cubin"]} == set(names.split())
    return max(kernel["shared"] for kernel in kernels)
