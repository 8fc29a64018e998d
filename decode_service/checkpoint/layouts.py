"""Reads a linear layer's weight, in whichever layout its checkpoint has.

In every layout, the codes that share a word or a byte count from its low bits. Scales for activations, keys and values
are passed over, since no kernel rounds those by a fixed scale.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from decode_service.checkpoint.quantization_config import Scheme
from decode_service.checkpoint.weights import FLOATS, Weights
from decode_service.quantization.weight import Code, QuantizedWeight, Weight
from guiderail_shared.runtime.errors import StartupError

ALL = slice(None)

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # Where in its word each of eight outputs is.
_INTEGERS = {4: Code.UINT4, 8: Code.UINT8}


class _Parts(NamedTuple):
    """The arguments of `QuantizedWeight.of`."""

    code: Code
    codes: Tensor
    scales: Tensor
    zeros: Tensor
    groups: Tensor


class _Module(NamedTuple):
    """A quantized linear layer of the checkpoint."""

    weights: Weights
    scheme: Scheme
    name: str
    outputs: int
    inputs: int

    def __contains__(self, part: object) -> bool:
        return f"{self.name}.{part}" in self.weights

    def stored(self, part: str) -> tuple[str, tuple[int, ...]]:
        return self.weights.stored(f"{self.name}.{part}")

    def get(self, part: str, types: tuple[str, ...], *shape: int) -> Tensor:
        return self.weights.get(f"{self.name}.{part}", *shape, types=types)


def read_weight(
    weights: Weights, name: str, outputs: int, inputs: int, rows: slice = ALL, columns: slice = ALL
) -> Weight:
    """Read some of the rows and columns of the module `name`."""
    plain, scheme = f"{name}.weight", weights.scheme
    if not scheme or (plain in weights and weights.stored(plain)[0] in FLOATS):
        return weights.get(plain, outputs, inputs, part=(rows, columns))
    module = _Module(weights, scheme, name, outputs, inputs)
    if scheme.method in ("awq", "gptq"):
        read = _awq if scheme.method == "awq" else _gptq
        if "bias" in module and not weights.peek(f"{name}.bias").any():  # Some writers give every layer one.
            weights.unread.discard(f"{name}.bias")
    elif "weight_packed" in module:
        read = _mxfp4 if module.stored("weight_packed")[0] == "U8" else _packed_integers
    else:
        read = _bytes
    code, codes, scales, zeros, groups = read(module)
    return QuantizedWeight.of(code, codes[rows, columns], scales[rows], zeros[rows], groups[columns])


def read_mxfp4_expert(
    weights: Weights, name: str, expert: int, shape: tuple[int, int, int], rows: Tensor, columns: slice
) -> QuantizedWeight:
    """Read some of the rows and columns of one expert, from a stack of that `shape` as gpt-oss stores it."""
    (count, outputs, inputs), part = shape, (slice(expert, expert + 1),)
    blocks = weights.get(f"{name}_blocks", count, outputs, inputs // 32, 16, part=part, types=("U8",))
    exponents = weights.get(f"{name}_scales", count, outputs, inputs // 32, part=part, types=("U8",))
    code, codes, scales, zeros, groups = _from_mxfp4(blocks[0, rows].flatten(1), exponents[0, rows])
    return QuantizedWeight.of(code, codes[:, columns], scales, zeros, groups[columns])


def _bytes(module: _Module) -> _Parts:
    """Read FP8 or int8, which every layout stores as a plain `[output, input]`."""
    weight = module.get("weight", ("F8_E4M3", "I8"), module.outputs, module.inputs)
    scales, groups = _scales(module, "weight_scale_inv" if "weight_scale_inv" in module else "weight_scale")
    if weight.dtype == torch.int8:
        return _Parts(Code.UINT8, weight.view(torch.uint8) ^ 128, scales, _zero_points(module, scales, 8), groups)
    return _Parts(Code.E4M3, weight.view(torch.uint8), scales, torch.zeros_like(scales, dtype=torch.uint8), groups)


def _packed_integers(module: _Module) -> _Parts:
    """Read compressed-tensors' words, which run along the inputs."""
    bits = 4 if module.stored("weight_packed")[1][-1] == _words(module.inputs, 4) else 8
    words = module.get("weight_packed", ("I32",), module.outputs, _words(module.inputs, bits))
    scales, groups = _scales(module, "weight_scale")
    groups = _listed_groups(module, "weight_g_idx", scales) if "weight_g_idx" in module else groups
    return _Parts(
        _INTEGERS[bits], _unpack(words, bits, module.inputs), scales, _zero_points(module, scales, bits), groups
    )


def _mxfp4(module: _Module) -> _Parts:
    """Read FP4 with a power of two for each 32 inputs."""
    pairs = module.get("weight_packed", ("U8",), module.outputs, module.inputs // 2)
    return _from_mxfp4(pairs, module.get("weight_scale", ("U8",), module.outputs, -(-module.inputs // 32)))


def _from_mxfp4(pairs: Tensor, exponents: Tensor) -> _Parts:
    inputs, scales = 2 * pairs.shape[1], torch.exp2(exponents.float() - 127)
    return _Parts(Code.E2M1, _unpack(pairs, 4, inputs), scales, torch.zeros_like(exponents), torch.arange(inputs) // 32)


def _awq(module: _Module) -> _Parts:
    """Read AWQ, whose tensors are `[input, output]`, with the outputs of a word shuffled."""

    def unpack(part: str, rows: int) -> Tensor:
        codes = _unpack(module.get(part, ("I32",), rows, module.outputs // 8), 4, module.outputs)
        return codes.reshape(rows, -1, 8)[:, :, _AWQ_PLACES].flatten(1).T

    scales = _transposed_scales(module)
    codes, zeros = unpack("qweight", module.inputs), unpack("qzeros", scales.shape[1])
    return _Parts(Code.UINT4, codes, scales, zeros, _even_groups(module, scales.shape[1]))


def _gptq(module: _Module) -> _Parts:
    """Read GPTQ, whose words of codes run along the inputs, and those of zero points along the outputs."""
    bits = 4 if module.stored("qweight")[1][0] == _words(module.inputs, 4) else 8
    words, scales = (
        module.get("qweight", ("I32",), _words(module.inputs, bits), module.outputs),
        _transposed_scales(module),
    )
    stored = module.get("qzeros", ("I32",), scales.shape[1], _words(module.outputs, bits))
    zeros = _unpack(stored, bits, module.outputs).T + module.scheme.zero_offset & (1 << bits) - 1
    if module.scheme.is_symmetric:  # Some files are labelled with the wrong version, and so the wrong offset.
        zeros.fill_(1 << bits - 1)
    groups = _listed_groups(module, "g_idx", scales) if "g_idx" in module else _even_groups(module, scales.shape[1])
    return _Parts(_INTEGERS[bits], _unpack(words.T, bits, module.inputs), scales, zeros, groups)


def _scales(module: _Module, part: str) -> tuple[Tensor, Tensor]:
    """Read scales by tensor, output, group or block. Returns them as `[output, group]`, and each input's group."""
    scales = module.get(part, (*FLOATS, "F8_E8M0"), *module.stored(part)[1]).float()
    scales = scales.reshape(len(scales) if scales.ndim else 1, -1)
    if block := module.scheme.block:
        height, width = block
        if scales.shape == (-(-module.outputs // height), -(-module.inputs // width)):
            return scales.repeat_interleave(height, 0)[: module.outputs], torch.arange(module.inputs) // width
    if scales.numel() > 1 and len(scales) != module.outputs:
        raise StartupError(f"{module.name}.{part} has the shape {tuple(scales.shape)}, which fits no known layout")
    return scales.expand(module.outputs, -1), _even_groups(module, scales.shape[1])


def _transposed_scales(module: _Module) -> Tensor:
    return module.get("scales", FLOATS, *module.stored("scales")[1][:1], module.outputs).float().T


def _zero_points(module: _Module, scales: Tensor, bits: int) -> Tensor:
    """Read compressed-tensors' zero points, which are signed unless packed. Without any, all are in the middle."""
    part, middle = "weight_zero_point", 1 << bits - 1
    if part not in module:
        return torch.full(scales.shape, middle, dtype=torch.uint8)
    kind, shape = module.stored(part)
    if kind == "I32":
        words = module.get(part, ("I32",), _words(module.outputs, bits), scales.shape[1])
        return _unpack(words.T, bits, module.outputs).T
    signed = module.get(part, ("I8",), *(shape if shape in ((), (1,)) else scales.shape))
    return (signed.int() + middle).to(torch.uint8).expand(scales.shape)


def _even_groups(module: _Module, count: int) -> Tensor:
    if not count or module.inputs % count:
        raise StartupError(
            f"{module.name} has {count} groups of scales, which do not divide its {module.inputs} inputs"
        )
    return torch.arange(module.inputs) // (module.inputs // count)


def _listed_groups(module: _Module, part: str, scales: Tensor) -> Tensor:
    groups = module.get(part, ("I32", "I64"), module.inputs).long()
    if not 0 <= groups.min() <= groups.max() < scales.shape[1]:
        raise StartupError(f"{module.name}.{part} names a group that has no scale")
    return groups


def _words(codes: int, bits: int) -> int:
    return -(-codes * bits // 32)


def _unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """Split each row into its first `count` codes, a byte for each."""
    codes = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return (torch.stack([codes & 15, codes >> 4], 2).flatten(1) if bits == 4 else codes)[:, :count]
