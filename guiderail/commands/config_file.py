"""Reads the YAML file of `--config`, whose keys are flags."""

import json
import warnings
from pathlib import Path

from guiderail.commands.common import CommandError, needing_extra


def read_config_file(path: Path) -> dict[str, list[str]]:
    """Read each key's values, as a command line would spell them. A key with no value is left out."""
    with needing_extra("serve"):
        from ruamel.yaml import YAML
        from ruamel.yaml.error import YAMLError

    if not (data := path.read_bytes()).strip():
        raise CommandError(f"{path} is empty")
    # Read with types, a key of 0123 or a revision of 1e10 would come back as another text.
    with_types, as_texts = (YAML(typ=kind, pure=True) for kind in ("safe", "base"))
    with_types.version = (1, 1)  # As in vLLM, `no` is false.
    hint = "; its no-break spaces are not spaces to YAML" * ("\xa0".encode() in data)
    try:
        with warnings.catch_warnings(action="ignore"):  # That version frowns on 1e6.
            typed, texts = with_types.load(data), as_texts.load(data)
    except (YAMLError, ValueError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        cause = f", line {mark.line + 1}: {problem}" if mark else f": {error}".partition("\n")[0]
        raise CommandError(f"{path}{cause}{hint or '; it must be YAML, in UTF-8'}") from None
    if not isinstance(typed, dict | None):
        raise CommandError(f"{path} must hold a flag and its value on each line, such as `max-model-len: 32k`{hint}")
    flags = {}
    for key, value in (typed or {}).items():
        if isinstance(value, dict):
            flags[str(key)] = [json.dumps(value, default=str)]
        elif value not in (None, []):
            text = texts.get(key, value)
            flags[str(key)] = [*map(str, text)] if isinstance(text, list) else [str(text)]
    return flags
