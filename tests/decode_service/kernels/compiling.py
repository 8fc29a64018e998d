"""A program that compiles whatever the Triton kernels would launch, for a card that need not be there.

It takes the names of a card, a model and a dtype, and must run without the interpreter.
For each kernel, it prints a line of JSON.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from decode_service.checkpoint.dimensions import ModelDimensions
from decode_service.kernels.gpu import shapes
from decode_service.kernels.gpu.backend import TritonKernels
from decode_service.kernels.gpu.fp8 import ScaledProduct
from decode_service.kernels.gpu.grouped import GroupedProduct
from decode_service.quantization.rounding import to_fp8
from decode_service.quantization.weight import Code, QuantizedWeight
from decode_service.runner.probes import _results, _sampling_cases
from tests.support.cards import CARDS

MODELS = {
    # With experts, and the recurrent layers of Qwen3.5.
    "llama": ModelDimensions(1, 4096, 14336, 32, 8, 128, 1e-5, expert_inner=768, taps=4, state=(128, 128)),
    "gemma": ModelDimensions(1, 3584, 14336, 16, 8, 256, 1e-6, rotary_share=0.75, expert_inner=512),
    "gemma4": ModelDimensions(1, 5376, 21504, 32, 4, 512, 1e-6, expert_inner=704),
}

card, sizes, dtype = CARDS[sys.argv[1]], MODELS[sys.argv[2]], getattr(torch, sys.argv[3])
target, seen = GPUTarget("cuda", card.capability, 32), set()
backend = make_backend(target)


def compile_instead(function, *arguments, grid, warmup, **options):
    """With the specialization that a real launch would use."""
    binder = create_function_from_signature(function.signature, function.params, backend)
    bound, specialization, extra = binder(*arguments, **options)
    options, signature, constants, attributes = function._pack_args(backend, options, bound, specialization, extra)
    kernel = triton.compile(ASTSource(function, signature, constants, attributes), target, options.__dict__)
    if kernel.hash not in seen:
        seen.add(kernel.hash)
        print(json.dumps({"name": kernel.name, "shared": kernel.metadata.shared, "cubin": len(kernel.asm["cubin"])}))


JITFunction.run = compile_instead
shapes.card_of = lambda _: card
kernels = TritonKernels(torch.device("cpu"), dtype)
_results(kernels, sizes)
if card.capability >= 89:
    _results(TritonKernels(torch.device("cpu"), dtype, torch.float8_e4m3fn), sizes)
x = torch.empty(70, 256, dtype=dtype)
for code in Code:
    by_group = torch.empty(64, 2), torch.empty(64, 2, dtype=torch.uint8)
    GroupedProduct(QuantizedWeight(code, torch.empty(64, 256, dtype=torch.uint8), *by_group, 128), x.device, dtype)(x)
if ScaledProduct.takes(weight := to_fp8(torch.ones(64, 256)), card.capability):
    ScaledProduct(weight, x.device, dtype)(x)
for arguments in _sampling_cases(kernels, 128_256):
    kernels.sample(*arguments)
