"""Speeds up Triton's interpreter, which patches the whole language again for every call that a kernel makes."""

from types import SimpleNamespace


def patch_once_a_launch():
    """Have it patch the language once for each module that a launch calls into. It computes the same."""
    from triton.runtime import interpreter

    patch, modules = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__module__ in modules:
            return None  # Only a launch reads the result, and that comes first.
        modules.add(function.__module__)
        scope = patch(function)
        return SimpleNamespace(restore=lambda: (modules.clear(), scope.restore()))

    interpreter._patch_lang = patch_once
