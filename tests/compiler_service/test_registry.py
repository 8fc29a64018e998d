import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import pytest_asyncio
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import create_engine

from compiler_service.registry.store import Store
from compiler_service.registry.tables import metadata
from shared.plan import Source
from tests.support.services import registry

in_shared_loop = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def http(tmp_path_factory):
    async with registry(tmp_path_factory.mktemp("registry")) as client:
        yield client


async def register(http, subject, schema, **fields):
    response = await http.post(f"/subjects/{subject}/versions", json={"schema": schema, **fields})
    return {name: value for name, value in (await response.json()).items() if name != "report"}


async def fetch(http, path):
    return await (await http.get(path)).json()


@in_shared_loop
async def test_versions_are_registered_listed_and_fetched(http):
    why_first, answer_first = {"properties": {"why": {}, "answer": {}}}, {"properties": {"answer": {}, "why": {}}}
    first, second = await register(http, "qa", why_first), await register(http, "qa", json.dumps(answer_first))
    assert (first["version"], second["version"], first["schemaType"]) == (1, 2, "JSON")
    assert "qa" in await fetch(http, "/subjects")
    assert await fetch(http, "/subjects/qa/versions") == [1, 2]
    assert await fetch(http, "/subjects/qa/versions/1") == first
    assert await fetch(http, "/subjects/qa/versions/latest") == await fetch(http, "/subjects/qa/versions/-1") == second
    assert list((await fetch(http, "/subjects/qa/versions/2/schema"))["properties"]) == ["answer", "why"]
    assert await fetch(http, f"/schemas/ids/{first['id']}") == {"schemaType": "JSON", "schema": first["schema"]}


@in_shared_loop
async def test_equal_content_keeps_its_version_and_shares_its_id(http):
    first = await register(http, "same", {"type": "null"})
    await register(http, "same", "[0-9]+", schemaType="REGEX")
    assert await register(http, "same", '{ "type" : "null" }') == first
    assert (await fetch(http, "/subjects/same/versions/latest"))["schemaType"] == "REGEX"
    assert (await register(http, "other", {"type": "null"}))["id"] == first["id"]


@in_shared_loop
async def test_simultaneous_registrations_get_distinct_gapless_versions(http):
    replies = await asyncio.gather(*(register(http, "busy", {"const": n % 6}) for n in range(12)))
    assert sorted(reply["version"] for reply in replies) == sorted([1, 2, 3, 4, 5, 6] * 2)


@in_shared_loop
async def test_a_registration_reports_the_width_of_its_grammar(http):
    response = await http.post("/subjects/wide/versions", json={"schema": {"type": "string", "format": "mood"}})
    assert "mood" in json.dumps((await response.json())["report"])


@in_shared_loop
async def test_numbers_and_data_are_stored_as_they_are_meant(http):
    text = '{"maximum": 79228162514264337593543950335.0, "minimum": 0.10000000000000001}'
    assert json.loads((await register(http, "n", text))["schema"]) == {"maximum": 2**96 - 1, "minimum": 0.1}
    reference = {"$ref": "registry:nobody/1"}
    assert (await register(http, "data", {"const": reference}))["version"] == 1
    assert (await register(http, "data", {"properties": {"const": reference}}))["error_code"] == 42201


@in_shared_loop
async def test_a_version_may_refer_to_a_fixed_version_only(http):
    await register(http, "part", {"type": "null"})
    assert (await register(http, "whole", {"items": {"$ref": "registry:part/1"}}))["version"] == 1
    for target in ("part/latest", "part/2", "part"):
        assert (await register(http, "whole", {"$ref": f"registry:{target}"}))["error_code"] == 42201


@in_shared_loop
@pytest.mark.parametrize(
    ("path", "body", "code", "cause"),
    [
        ("/subjects/nobody/versions", None, 40401, "nobody"),
        ("/subjects/nobody/versions/1", None, 40401, "nobody"),
        ("/subjects/known/versions/9", None, 40402, "known/9"),
        ("/subjects/known/versions/0", None, 42202, "'0'"),
        (f"/subjects/known/versions/{10**30}", None, 42202, "latest"),
        ("/schemas/ids/999", None, 40403, "999"),
        ("/nowhere", None, 404, "Not Found"),
        ("/subjects/bad/versions", "{", 400, "not valid JSON"),
        ("/subjects/bad/versions", "{}", 42201, "schema"),
        ("/subjects/bad/versions", '{"schema": "{"}', 42201, "not valid JSON"),
        ("/subjects/bad/versions", '{"schema": {"items": {"not": 1}}}', 42201, "#/items/not"),
        ("/subjects/bad/versions", '{"schema": {"minimum": 1e-400}}', 400, "more precise"),
        ("/subjects/bad/versions", r'{"schema": {"items": {"$ref": "registry:\ud800/1"}}}', 42201, "not found"),
        ("/subjects/bad/versions", '{"schema": false}', 42201, "unsatisfiable"),
        ("/subjects/bad/versions", '{"schema": {}, "schemaType": "AVRO"}', 42201, "schemaType"),
        ("/subjects/bad/versions", '{"schema": {}, "schemaType": "REGEX"}', 42201, "string"),
        ("/subjects/a%00b/versions", '{"schema": {}}', 42208, "printable"),
    ],
)
async def test_bad_input_gets_confluents_error(http, path, body, code, cause):
    await register(http, "known", {})
    response = await http.request("GET" if body is None else "POST", path, data=body)
    error = await response.json()
    assert (response.status, error["error_code"]) == (int(str(code)[:3]), code)
    assert cause in error["message"]
    assert "bad" not in await fetch(http, "/subjects")


def test_the_migrations_make_the_tables_that_the_code_expects(tmp_path):
    url = f"sqlite:///{tmp_path}/registry.db"
    Store(url).close()
    with create_engine(url).connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


def test_two_writers_on_one_database_never_share_a_number(tmp_path):
    stores = [Store(f"sqlite:///{tmp_path}/registry.db") for _ in range(2)]

    def add(n):
        source = Source.of_schema({"const": n})
        return stores[n % 2].add_version("race", source, source.digest({})).version

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(add, range(60))) == list(range(1, 61))
