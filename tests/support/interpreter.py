"""Mends Triton's interpreter, which is slow to call a function and rounds to FP8 wrongly."""

from types import SimpleNamespace

import torch


def patch_once_a_launch():
    """Have it patch the language once for each module that a launch calls into, and not for every call."""
    from triton.runtime import interpreter

    patch, modules = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__module__ in modules:
            return None  # Only a launch reads the result, and that comes first.
        modules.add(function.__module__)
        scope = patch(function)
        return SimpleNamespace(restore=lambda: (modules.clear(), scope.restore()))

    interpreter._patch_lang = patch_once


def round_to_fp8_as_a_card_does():
    """Have torch round. The interpreter loses the carry into the exponent, so that 1.99 becomes 1."""
    from triton import language
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    def by_torch(numbers, source, target, rounding):
        if target != language.float8e4nv:
            return convert(numbers, source, target, rounding)
        return torch.tensor(numbers).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    interpreter._convert_float = by_torch
