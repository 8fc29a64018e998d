"""The flags that say which model to serve, and how to read its files."""

import json
import logging
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from guiderail.commands import flags
from guiderail.commands.common import CommandError
from guiderail.commands.files import UNDECODED, read_text

if TYPE_CHECKING:
    from decode_service.config import ModelOptions
    from decode_service.frontend.prompts.chat_template import TemplateOptions

_STRAY_SPACE = re.compile(r"(?<!-)[%}]}([ \t]+$|\n\s+\Z)", re.MULTILINE)  # After a tag, where an editor hides it.
_log = logging.getLogger(__name__)


class ModelFlags(NamedTuple):
    model: flags.Model = "HuggingFaceTB/SmolLM2-360M-Instruct"
    served_model_name: flags.ServedModelName = None
    revision: flags.Revision = None
    tokenizer: flags.Tokenizer = None
    tokenizer_revision: flags.TokenizerRevision = None
    chat_template: flags.ChatTemplate = None
    default_chat_template_kwargs: flags.DefaultChatTemplateKwargs = "{}"
    tool_call_parser: flags.ToolCallParser = None
    reasoning_parser: flags.ReasoningParser = None
    generation_config: flags.GenerationConfig = "auto"
    override_generation_config: flags.OverrideGenerationConfig = "{}"
    hf_overrides: flags.HfOverrides = "{}"
    quantization: flags.Quantization = None
    download_dir: flags.DownloadDir = None
    hf_token: flags.HfToken = None
    max_model_len: flags.MaxModelLen = None

    @property
    def context(self) -> int | None:
        """The value of `--max-model-len`, or None for all that fit."""
        return None if self.max_model_len == flags.AUTO else self.max_model_len

    def names(self) -> list[str]:
        """Return the model's names in the API. Several come as a JSON list, since one may hold a space."""
        if not (self.served_model_name or "").startswith('["'):
            return [self.served_model_name or self.model]
        return [*map(str, parse_json("served-model-name", self.served_model_name or "", list))]

    def template_options(self) -> "TemplateOptions":
        from decode_service.frontend.prompts.chat_template import TemplateOptions
        from decode_service.frontend.prompts.reasoning_marks import marks_named

        try:
            marks_named(self.reasoning_parser or "")
        except ValueError as error:
            raise CommandError(f"--reasoning-parser {self.reasoning_parser} is not supported: {error}") from None
        variables = parse_json("default-chat-template-kwargs", self.default_chat_template_kwargs, dict)
        return TemplateOptions(variables, self.tool_call_parser or "", self.reasoning_parser or "")

    def options(self) -> "ModelOptions":
        from decode_service.config import ModelOptions

        method = (self.quantization or "").lower()
        return ModelOptions(
            revision=self.revision,
            tokenizer=self.tokenizer,
            tokenizer_revision=self.tokenizer_revision,
            chat_template=_template_text(self.chat_template) if self.chat_template else None,
            generation_config=self.generation_config,
            override_generation_config=parse_json("override-generation-config", self.override_generation_config, dict),
            hf_overrides=parse_json("hf-overrides", self.hf_overrides, dict),
            max_model_len=self.context,
            quantization=None if method in ("", "none", "null") else method,
            download_dir=self.download_dir,
            hf_token=self.hf_token,
        )


def parse_json(flag: str, text: str, kind: type) -> Any:
    """Parse a flag's JSON, which must be of this `kind`: `dict` or `list`."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CommandError(f"--{flag} is not valid JSON: {error}") from None
    if not isinstance(value, kind):
        raise CommandError(f"--{flag} takes a JSON {'object' if kind is dict else 'list'}")
    return value


def _template_text(given: str) -> str:
    """Return the template that `--chat-template` holds, or read it from the file that the flag names."""
    if "{{" in given or "{%" in given:
        return given
    if Path(given).suffix.lower() == ".json":
        raise CommandError(f"--chat-template takes a file of Jinja; save the chat_template of {given} as one")
    if UNDECODED.search(text := read_text(Path(given))):
        raise CommandError(f"{given} has bytes that are not text; save the template as UTF-8")
    if stray := _STRAY_SPACE.search(text):
        line = text.count("\n", 0, stray.start()) + 1
        _log.warning("%s, line %d: the spaces or blank lines after this tag go into the prompt", given, line)
    return text
