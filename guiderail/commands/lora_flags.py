"""The flags that say which LoRA adapters to serve."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from guiderail.commands import flags
from guiderail.commands.common import CommandError
from guiderail.commands.model_flags import parse_json

if TYPE_CHECKING:
    from decode_service.config import LoraConfig


class LoraFlags(NamedTuple):
    enable_lora: flags.EnableLora = False
    lora_modules: flags.LoraModules = None
    max_loras: flags.MaxLoras = 4
    max_lora_rank: flags.MaxLoraRank = 16
    allowed_lora_dir: flags.AllowedLoraDir = None

    def config(self, data_dir: Path, *, has_register_key: bool) -> "LoraConfig":
        from decode_service.config import LoraConfig

        modules, folder = self._modules(), self.allowed_lora_dir and self.allowed_lora_dir.expanduser()
        if (modules or folder) and not self.enable_lora:
            raise CommandError(f"{'--lora-modules' if modules else '--allowed-lora-dir'} needs --enable-lora")
        if folder and not has_register_key:
            raise CommandError("--allowed-lora-dir needs a --register-key, which loading an adapter takes")
        if folder and not folder.is_dir():
            raise CommandError(f"--allowed-lora-dir {folder} is not a folder")
        return LoraConfig(
            self.max_loras * self.enable_lora, self.max_lora_rank, modules, folder, data_dir / LoraConfig.store
        )

    def _modules(self) -> dict[str, str]:
        """Return each adapter's path by its name. Several come as a JSON list, since a path may hold a space."""
        given, modules = (self.lora_modules or "").strip(), dict[str, str]()
        if given.lower() in ("", "none", "null"):
            return modules
        for module in parse_json("lora-modules", given, list) if given.startswith("[") else [given]:
            name, path = _name_and_path(module)
            if name in modules:
                raise CommandError(f"--lora-modules names two adapters '{name}'")
            modules[name] = str(Path(path).expanduser())  # A shell does not expand it after `=`.
        return modules


def _name_and_path(module: object) -> tuple[str, str]:
    """Read `NAME=PATH`, or an object with a name and a path, which may itself be JSON text."""
    if isinstance(module, str) and module.startswith("{"):
        module = parse_json("lora-modules", module, dict)
    name, path = (
        (module.get("name"), module.get("path")) if isinstance(module, dict) else str(module).partition("=")[::2]
    )
    if not (name and path and isinstance(name, str) and isinstance(path, str)):
        raise CommandError(f"--lora-modules takes NAME=PATH, not {module!r}")
    return name, path
