"""Reads a command line as `vllm serve` does, and rewrites it in the one spelling that Typer knows.

It takes a model by position, underscores for dashes, several values after one flag, a key of a JSON flag after a dot,
and a file of flags. Each flag is passed on, or noted in the log, or refused: none is dropped in silence.
"""

import json
import logging
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import typer
from typer.core import TyperCommand, TyperOption

from guiderail.commands.common import CommandError, needing_extra, reporting_errors
from guiderail.commands.config_file import read_config_file
from guiderail.commands.fields import with_value
from guiderail.commands.model_flags import parse_json
from guiderail.commands.vllm_flags import RENAMED, SHORT, TRANSLATED, VLLM_ONLY
from guiderail.http import Json

_OWN_OBJECTS = ("default-chat-template-kwargs", "hf-overrides", "override-generation-config")
_OBJECTS = {*_OWN_OBJECTS, *(name.partition(".")[0] for name in VLLM_ONLY if "." in name)}  # Taken key by key.
_LISTS = ("api-key", "cudagraph-capture-sizes", "ignore-patterns", "lora-modules", "served-model-name")
_TRUTHS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_Result = TypeVar("_Result")
_log = logging.getLogger(__name__)


class Flag(NamedTuple):
    name: str  # Without its first dashes.
    values: list[str]


class ServiceCommand(TyperCommand):
    """A Typer command that takes its arguments as `vllm serve` does."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with reporting_errors():
            args, self._notes = (["--help"], []) if "--help" in args else _CommandLine(self.params).rewrite(args)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with needing_extra("serve"):
            from guiderail_shared.runtime.logs import start_logging
        start_logging()
        for note in self._notes:
            _log.info("%s", note)
        return super().invoke(ctx)


def call_with_flags(function: Callable[..., _Result], flags: Mapping[str, Any], context: object) -> _Result:
    """Call a Typer command with Python's values for its flags, which are checked as on a command line."""
    (app := typer.Typer(add_completion=False)).command()(function)
    command, given = typer.main.get_command(app), {name: value for name, value in flags.items() if value is not None}
    texts = {name: json.dumps(one) if isinstance(one, bool | dict | list) else one for name, one in given.items()}
    try:
        arguments, _ = _CommandLine(command.params).rewrite([f"--{name}={text}" for name, text in texts.items()])
        result: _Result = command.main(arguments, standalone_mode=False, obj=context)
    except typer.BadParameter as error:
        raise CommandError(error.format_message()) from None
    return result


class _CommandLine:
    """Rewrites a command line for one command's options."""

    def __init__(self, parameters: Iterable[object]) -> None:
        options = {one.opts[0].removeprefix("--"): one for one in parameters if isinstance(one, TyperOption)}
        self._repeatable = {name for name, one in options.items() if one.multiple}
        self._switches = {name for name, one in options.items() if one.is_flag}
        self._switches |= {name for name, one in VLLM_ONLY.items() if one.is_switch}
        self._known = {*options, *VLLM_ONLY, *RENAMED, *_OBJECTS, *(f"no-{name}" for name in self._switches)}

    def rewrite(self, words: Sequence[str]) -> tuple[list[str], list[str]]:
        """Return the arguments for Typer, and a note on each flag that needs no action."""
        given = list(self._split(words))
        flags = self._collect(given)
        if paths := flags.pop("config", None):
            flags = self._from_file(Path(paths[0])) | flags
        greedy = next((flag.name for flag in given if len(flag.values) > 1), None)
        if greedy and "model" not in flags and not os.environ.get("GUIDERAIL_MODEL"):
            raise CommandError(f"--{greedy} takes all the words that follow it, so name the model first")
        foreign = [name for name in flags if {name, _stem(name)} & VLLM_ONLY.keys()]
        notes = [_note(Flag(name, flags.pop(name))) for name in foreign]
        return list(self._to_arguments(flags)), notes

    def _split(self, words: Sequence[str]) -> Iterator[Flag]:
        rest, model = deque(words), None
        while rest:
            word = re.sub(r"^-O(?=\d)", "-O=", rest.popleft())
            if not word.startswith("-"):
                if model:
                    raise CommandError(f"'{word}' belongs to no flag, and the model is already '{model}'")
                word = f"--model={word}"
            spelled, equals, value = word.partition("=")
            name, values = self._name(spelled), [value if equals else "true"]
            if not equals and (name.removeprefix("no-") not in self._switches or "." in name):
                if not rest or rest[0].startswith("--"):
                    raise CommandError(f"{spelled} needs a value")
                values = [rest.popleft()]
                while name in _LISTS and rest and not rest[0].startswith("-"):
                    values.append(rest.popleft())
            model = values[0] if name == "model" else model
            yield Flag(name, values)

    def _from_file(self, path: Path) -> dict[str, list[str]]:
        given = read_config_file(path)
        try:
            flags = self._collect(Flag(self._name(key), values) for key, values in given.items())
        except CommandError as error:
            raise CommandError(f"{path}: {error}") from None
        if "config" in flags:
            raise CommandError(f"{path} cannot name another file of flags")
        return flags

    def _name(self, spelled: str) -> str:
        flag, dot, key = spelled.partition(".")
        stem = SHORT.get(flag, flag.removeprefix("--").replace("_", "-"))
        if stem not in self._known:
            near = "".join(f"; did you mean --{one}?" for one in get_close_matches(stem, self._known, 1))
            raise CommandError(f"{flag} is not one of Guiderail's flags, or of those that it takes from vLLM{near}")
        if dot and stem not in _OBJECTS and stem not in VLLM_ONLY:
            raise CommandError(f"{flag} has no keys, so {spelled} means nothing")
        return stem + dot + key

    def _collect(self, given: Iterable[Flag]) -> dict[str, list[str]]:
        """Collect flags by name. Of one that is given twice the last counts, unless it is repeatable."""
        flags: dict[str, list[str]] = {}
        for flag in given:
            for name, values in self._normalize(flag):
                flags[name] = [*flags.get(name, ()), *values] if name in self._repeatable else values
        return flags

    def _normalize(self, flag: Flag) -> Iterator[Flag]:
        """Yield what a flag stands for: Guiderail's own name, a switch as `true` or `false`, and JSON taken apart."""
        name, values = RENAMED.get(flag.name, flag.name), flag.values
        if len(values) > 1 and not (name in _LISTS or name in self._repeatable or name in VLLM_ONLY):
            raise CommandError(f"--{name} takes one value")
        if name in _OBJECTS:
            for key, value in parse_json(name, values[0], dict).items():
                is_bare = isinstance(value, str) and name not in _OWN_OBJECTS
                yield from self._normalize(Flag(f"{name}.{key}", [value if is_bare else json.dumps(value)]))
            return
        if name == "allowed-origins" and values[0].startswith("["):
            values = [*map(str, parse_json(name, values[0], list))]
        if (switch := name.removeprefix("no-")) in self._switches:
            if (truth := _TRUTHS.get(values[0].lower())) is None:
                raise CommandError(f"--{name} is true or false, not '{values[0]}'")
            name, values = switch, [json.dumps(truth == (name == switch))]
        if translated := TRANSLATED.get((name, values[0])):
            name, *values = translated
        yield Flag(name, values)

    def _to_arguments(self, flags: Mapping[str, list[str]]) -> Iterator[str]:
        objects: Json = {}
        for name, values in flags.items():
            if _stem(name) in _OWN_OBJECTS:
                objects = with_value(objects, name, values[0])
            elif "." in name:
                raise CommandError(f"--{name} is not supported")
            elif name in self._switches:
                yield f"--{name}" if values == ["true"] else f"--no-{name}"
            elif name in ("lora-modules", "served-model-name") and len(values) > 1:
                yield f"--{name}={json.dumps(values)}"
            else:
                yield from (f"--{name}={value}" for value in values)
        yield from (f"--{name}={json.dumps(value)}" for name, value in objects.items())


def _note(flag: Flag) -> str:
    """Say why one of vLLM's flags needs no action. It raises if the flag asks for what cannot be done."""
    foreign, value = VLLM_ONLY.get(flag.name) or VLLM_ONLY[_stem(flag.name)], " ".join(flag.values)
    shown = f"--{'no-' * (value == 'false')}{flag.name}" if foreign.is_switch else f"--{flag.name} {value}"
    if not re.fullmatch(foreign.harmless, value):
        raise CommandError(f"{shown} cannot be honoured: {foreign.reason}")
    return f"{shown} needs no action: {foreign.reason}"


def _stem(name: str) -> str:
    return name.partition(".")[0]
