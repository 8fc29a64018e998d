"""The registry's copies of adapters last as long as they are needed, and nothing else is ever deleted."""

import asyncio

import pytest

from decode_service.config import LoraConfig
from decode_service.frontend.adapters import AdapterRegistry
from decode_service.frontend.errors import RequestError
from tests.support.adapters import save_adapter
from tests.support.services import eventually

SHAPES = {f"model.layers.{layer}.self_attn.q_proj": (48, 48) for layer in range(2)}


async def test_a_copy_outlasts_its_name_for_as_long_as_a_request_uses_it(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("decode_service.frontend.adapters._GRACE_SECONDS", 0)
    own = save_adapter(tmp_path / "own", tiny_model, target_modules=["q_proj"])
    files = set(own.iterdir())
    registry = AdapterRegistry(config := LoraConfig(1, allowed_lora_dir=tmp_path, store=own), SHAPES, ["base"])
    for name in "ab":
        await registry.load(name, "own", False)
    async with registry.use("a") as first, registry.use("b") as second:
        assert first.digest == second.digest and first.number != second.number
        await registry.unload("a")
        await asyncio.sleep(0.01)
        assert config.path_of(first.number).exists()
    await eventually(lambda: not config.path_of(first.number).exists())
    assert config.path_of(second.number).exists()
    registry.close()
    assert set(own.iterdir()) == files


async def test_without_an_allowed_folder_nothing_is_loaded_or_unloaded(tmp_path):
    registry = AdapterRegistry(LoraConfig(1, store=tmp_path), SHAPES, ["base"])
    for change in (registry.load("a", str(tmp_path), False), registry.unload("a")):
        with pytest.raises(RequestError, match="only on a server with --allowed-lora-dir"):
            await change
