"""The public names of `guiderail_shared`, under a name that any package of the user's own may take over.

Many projects have a `shared`, so Guiderail never imports this one, and it hides no other. The wheel installs it as
`shared.py`, which overwrites no package's files.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from itertools import dropwhile
from pathlib import Path
from pkgutil import extend_path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from guiderail_shared import AmbiguityError, BannedTokenError, Matcher, Snapshot, SnapshotError, Vocabulary

__all__ = ["AmbiguityError", "BannedTokenError", "Matcher", "Snapshot", "SnapshotError", "Vocabulary"]
__path__ = extend_path([], __name__)  # A user's folder that has no `__init__.py` keeps its modules.
if (_beside := Path(__file__).with_suffix("")).is_dir():  # `extend_path` finds `shared.py` in this one's place.
    __path__.append(str(_beside))


def __getattr__(name: str) -> object:
    """Import a public name on first use, since it needs the `compiler` extra and a user's own modules do not."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("guiderail_shared"), name)


def _hidden_package() -> ModuleSpec | None:
    """Find the `shared` that Python would import if this one were not there, such as an editable install."""
    specs = [PathFinder.find_spec(__name__, [entry]) for entry in sys.path]
    specs += (finder.find_spec(__name__, None) for finder in sys.meta_path[sys.meta_path.index(PathFinder) + 1 :])
    by_file = {spec.origin: spec for spec in specs if spec and spec.origin}
    later = dropwhile(lambda spec: spec.origin != __file__, by_file.values())
    return next((spec for spec in later if spec.origin != __file__), None)


if (_theirs := _hidden_package()) and _theirs.loader:
    sys.modules[__name__] = module_from_spec(_theirs)
    _theirs.loader.exec_module(sys.modules[__name__])
