"""A release's registry and snapshots. `record.HISTORY` says what the registry holds."""

import base64
import hashlib
import json
import zlib

import pytest

from shared import Matcher, Snapshot
from tests.releases.promises import FOLDERS
from tests.support.databases import KINDS, database
from tests.support.matching import BYTES
from tests.support.services import registry
from tests.support.sql import differences, execute

GRAMMARS = [
    pytest.param(case, id=f"{folder.name}-{case['id']}")
    for folder in FOLDERS
    for case in map(json.loads, (folder / "grammars.jsonl").read_bytes().splitlines())
]


@pytest.mark.parametrize("kind", KINDS)
async def test_its_registry_is_taken_up(release, kind, tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")  # A socket's path must be short.
    with database(kind, folder) as url:
        execute(url, (release / f"registry.{kind}.sql").read_text())
        async with registry(folder, database_url=url) as http:

            async def reply(method, path, body=None):
                return await (await http.request(method, f"/subjects/ticket{path}", json=body)).json()

            production, text = await reply("GET", "/versions/production"), '{"why": "a", "answer": 7}'
            assert list((await reply("GET", "/versions/1/schema"))["properties"]) == ["why", "answer"]
            assert (await reply("POST", "/versions", production | {"id": None, "version": None}))["version"] == 1
            assert (await reply("POST", "/versions/1/check", {"text": text}))["match"]["matches"]
            assert await reply("GET", "/versions?deletedOnly=true") == [2]
            assert (await reply("POST", "/versions", {"schema": {"type": "null"}}))["error_code"] == 40901
            assert (await reply("POST", "/versions", {"schema": {}})).items() >= {"version": 3, "id": 4}.items()
        assert differences(url) == []


@pytest.mark.parametrize("case", GRAMMARS)
def test_its_snapshots_give_the_masks_that_they_did(case):
    data, masks = zlib.decompress(base64.b64decode(case["snapshot"])), hashlib.sha256()
    snapshot = Snapshot.from_bytes(data)
    for text in case["texts"]:
        matcher = Matcher(snapshot, BYTES)
        for token in (*text.encode(), 256):
            masks.update(matcher.mask().tobytes())
            matcher.accept(token)
    assert case["texts"] and masks.hexdigest() == case["masks"]
    assert snapshot.to_bytes() == data
