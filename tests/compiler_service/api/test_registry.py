"""The registry over HTTP. Each test runs on SQLite and on PostgreSQL."""

import asyncio
import json

import pytest
import pytest_asyncio
from confluent_kafka.schema_registry import Schema, SchemaReference, SchemaRegistryClient, SchemaRegistryError

from guiderail_shared.http.access import Access
from tests.support.databases import KINDS, database
from tests.support.schemas import is_valid
from tests.support.services import registry

pytestmark = pytest.mark.asyncio(loop_scope="module")
FILE = {"Content-Type": "application/octet-stream"}


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=KINDS)
async def http(request, tmp_path_factory):
    folder, access = tmp_path_factory.mktemp("registry"), Access(["reader"], ["writer"])
    with database(request.param, folder) as url:
        async with registry(folder, database_url=url, access=access, inference_url="http://localhost:1") as client:
            client.session.headers["Authorization"] = "Bearer writer"
            yield client


async def call(http, method, path, body=None):
    """The reply, or the code of its error."""
    response = await http.request(method, path, json=body)
    reply = await response.json()
    assert response.status == 200 or str(reply["error_code"]).startswith(str(response.status))
    return reply if response.status == 200 else reply["error_code"]


async def register(http, subject, schema, **fields):
    response = await http.post(f"/subjects/{subject}/versions", json={"schema": schema, **fields})
    return {name: value for name, value in (await response.json()).items() if name not in ("report", "warnings")}


async def fetch(http, path):
    return await (await http.get(path)).json()


async def test_versions_are_registered_listed_and_fetched(http):
    why_first, answer_first = (
        {"properties": {name: {} for name in names}, "required": ["answer", "why"]}
        for names in (["why", "answer"], ["answer", "why"])
    )
    first, second = await register(http, "qa", why_first), await register(http, "qa", json.dumps(answer_first))
    assert (first["version"], second["version"], first["schemaType"]) == (1, 2, "JSON")
    assert "qa" in await fetch(http, "/subjects")
    assert await fetch(http, "/subjects/qa/versions") == [1, 2]
    assert await fetch(http, "/subjects/qa/versions/1") == first
    assert await fetch(http, "/subjects/qa/versions/latest") == await fetch(http, "/subjects/qa/versions/-1") == second
    assert list((await fetch(http, "/subjects/qa/versions/2/schema"))["properties"]) == ["answer", "why"]
    for number in (1, 2):
        checked = await call(http, "POST", f"/subjects/qa/versions/{number}/check", {"text": '{"why": 1, "answer": 2}'})
        assert checked["match"]["matches"] == (number == 1)
    assert await fetch(http, f"/schemas/ids/{first['id']}") == {"schemaType": "JSON", "schema": first["schema"]}


async def test_equal_content_keeps_its_version_and_shares_its_id(http):
    first = await register(http, "same", {"type": "null"})
    await register(http, "same", "[0-9]+", schemaType="REGEX")
    assert await register(http, "same", '{ "type" : "null" }') == first
    assert (await fetch(http, "/subjects/same/versions/latest"))["schemaType"] == "REGEX"
    assert (await register(http, "other", {"type": "null"}))["id"] == first["id"]


async def test_simultaneous_registrations_get_distinct_gapless_versions(http):
    replies = await asyncio.gather(*(register(http, "busy", {"const": n % 6}) for n in range(12)))
    assert sorted(reply["version"] for reply in replies) == sorted([1, 2, 3, 4, 5, 6] * 2)


async def test_a_registration_reports_the_width_of_its_grammar(http):
    response = await http.post("/subjects/wide/versions", json={"schema": {"type": "string", "format": "mood"}})
    assert "mood" in json.dumps((await response.json())["report"])


async def test_numbers_and_data_are_stored_as_they_are_meant(http):
    text = '{"maximum": 79228162514264337593543950335.0, "minimum": 0.10000000000000001}'
    assert json.loads((await register(http, "n", text))["schema"]) == {"maximum": 2**96 - 1, "minimum": 0.1}
    reference = {"$ref": "registry:nobody/1"}
    assert (await register(http, "data", {"const": reference}))["version"] == 1
    assert (await register(http, "data", {"properties": {"const": reference}}))["error_code"] == 42201


async def test_a_version_may_refer_to_a_fixed_version_only(http):
    await register(http, "part", {"type": "null"})
    assert (await register(http, "whole", {"items": {"$ref": "registry:part/1"}}))["version"] == 1
    for target in ("part/latest", "part/2", "part"):
        assert (await register(http, "whole", {"$ref": f"registry:{target}"}))["error_code"] == 42201


@pytest.mark.parametrize(
    ("path", "body", "code", "cause"),
    [
        ("/subjects/nobody/versions", None, 40401, "nobody"),
        ("/subjects/nobody/versions/1", None, 40401, "nobody"),
        ("/subjects/known/versions/9", None, 40402, "known/9"),
        ("/subjects/known/versions/0", None, 42202, "'0'"),
        (f"/subjects/known/versions/{10**30}", None, 42202, "latest"),
        ("/schemas/ids/99999", None, 40403, "999"),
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
        ("/subjects/bad/versions", '{"schema": {}, "id": 7}', 42205, "id"),
        ("/subjects/bad/versions", '{"schema": {}, "version": 7}', 42205, "version"),
        ("/subjects?limit=many", None, 400, "limit"),
    ],
)
async def test_bad_input_gets_confluents_error(http, path, body, code, cause):
    await register(http, "known", {})
    response = await http.request("GET" if body is None else "POST", path, data=body)
    error = await response.json()
    assert (response.status, error["error_code"]) == (int(str(code)[:3]), code)
    assert cause in error["message"]
    assert "bad" not in await fetch(http, "/subjects")


async def test_confluents_own_client_works(http):
    def use():
        settings = {"url": str(http.make_url("")), "basic.auth.user.info": "anyone:writer"}
        client, fresh = SchemaRegistryClient(settings), lambda: SchemaRegistryClient(settings)
        street = Schema('{"type":"string","maxLength":9}', "JSON")
        references = [SchemaReference("street.json", "c/street", 1)]
        home = Schema('{"$id":"https://example.com/home.json","items":{"$ref":"street.json"}}', "JSON", references)
        street_id, registered = (
            client.register_schema("c/street", street),
            client.register_schema_full_response("c-home", home),
        )
        assert fresh().get_schema(street_id) == street
        assert fresh().get_schema_by_guid(registered.guid) == home
        assert fresh().lookup_schema("c-home", home).version == client.get_latest_version("c-home").version == 1
        assert fresh().get_version("c-home", 1).schema.references == references
        assert client.get_referenced_by("c/street", 1) == [registered.schema_id]
        assert client.get_subjects(subject_prefix="c-") == client.get_subjects_by_schema_id(registered.schema_id)
        assert [(one.subject, one.version) for one in client.get_schema_versions(street_id)] == [("c/street", 1)]
        assert "JSON" in client.get_schema_types()
        assert client.get_compatibility() == "NONE"
        client.set_compatibility("c/street", "backward")
        assert client.get_compatibility("c/street") == "BACKWARD"
        assert client.test_compatibility("c/street", Schema('{"type":"string"}', "JSON"))
        assert not client.test_compatibility_all_versions("c/street", Schema('{"type":"null"}', "JSON"))
        with pytest.raises(SchemaRegistryError) as caught:
            client.delete_version("c/street", 1)
        assert (caught.value.http_status_code, caught.value.error_code) == (422, 42206)
        assert client.delete_subject("c-home") == client.get_versions("c-home", deleted=True) == [1]
        assert client.delete_subject("c-home", permanent=True) == [1]
        assert client.delete_version("c/street", 1) == client.delete_version("c/street", 1, permanent=True) == 1

    await asyncio.to_thread(use)


async def test_a_version_is_deleted_softly_and_then_for_good(http):
    first, second = [await register(http, "d", {"const": f"d{n}"}) for n in (1, 2)]
    for method, path, expected in (
        ("DELETE", "/subjects/d/versions/2?permanent=true", 40407),
        ("DELETE", "/subjects/d?permanent=true", 40405),
        ("DELETE", "/subjects/d/versions/latest", 2),
        ("DELETE", "/subjects/d/versions/2", 40406),
        ("GET", "/subjects/d/versions/2", 40402),
        ("GET", "/subjects/d/versions/2?deleted=true", second),
        ("GET", "/subjects/d/versions/latest", first),
        ("GET", "/subjects/d/versions", [1]),
        ("GET", "/subjects/d/versions?deletedOnly=true", [2]),
        ("GET", "/subjects/d/versions?deleted=true&offset=1&limit=5", [2]),
        ("GET", f"/schemas/ids/{second['id']}/schema", {"const": "d2"}),
    ):
        assert await call(http, method, path) == expected, path
    assert await call(http, "POST", "/subjects/d", {"schema": {"const": "d2"}}) == 40403
    assert await call(http, "POST", "/subjects/d?deleted=true", {"schema": {"const": "d2"}}) == second
    assert await register(http, "d", {"const": "d2"}) == second | {"version": 3}
    for method, path, expected in (
        ("DELETE", "/subjects/d", [1, 3]),
        ("DELETE", "/subjects/d", 40404),
        ("GET", "/subjects/d/versions", 40401),
        ("GET", "/subjects?deletedOnly=true&subjectPrefix=d", ["d"]),
        ("DELETE", "/subjects/d?permanent=true", [1, 2, 3]),
        ("DELETE", "/subjects/d?permanent=true", 40401),
        ("GET", f"/schemas/ids/{first['id']}", 40403),
    ):
        assert await call(http, method, path) == expected, path
    assert (await register(http, "d", {"const": "d1"}))["id"] > second["id"]


async def test_a_declared_name_is_relative_to_the_id_of_the_schema_that_declares_it(http):
    await register(http, "geo", {"const": 1})
    geo = [{"name": "geo.json", "subject": "geo", "version": 1}]
    for number, key in enumerate(("$id", "id"), 1):  # The second means nothing after draft 4.
        await register(http, "site", {key: "https://example.com/site", "items": {"$ref": "geo.json"}}, references=geo)
        body = {"schema": {"items": {"$ref": f"registry:site/{number}"}}, "text": "[[1, 2]]"}
        assert (await call(http, "POST", "/check", body))["match"]["offset"] == 5


async def test_references_are_enforced_and_protect_what_they_name(http):
    def named(subject):
        return [{"name": "part.json", "subject": subject, "version": 1}]

    await register(http, "r-one", {"const": 1})
    await register(http, "r-two", {"const": 2})
    ones = await register(http, "r-ones", {"items": {"$ref": "part.json"}}, references=named("r-one"))
    twos = await register(http, "r-twos", {"items": {"$ref": "part.json"}}, references=named("r-two"))
    await register(http, "r-deep", {"items": {"$ref": "registry:r-twos/1"}})
    assert ones["id"] != twos["id"] and twos["references"] == named("r-two")
    for text, matches in (("[[2]]", True), ("[[1]]", False)):
        checked = await call(http, "POST", "/subjects/r-deep/versions/1/check", {"text": text})
        assert checked["match"]["matches"] == matches
    clash = await register(http, "r-both", {"anyOf": [{"$ref": f"registry:{name}/1"} for name in ("r-ones", "r-twos")]})
    assert "names both" in clash["message"]
    assert (await register(http, "r-lost", {}, references=named("nobody")))["error_code"] == 42201
    assert await call(http, "DELETE", "/subjects/r-twos") == await call(http, "DELETE", "/subjects/r-one") == 42206
    assert await call(http, "DELETE", "/subjects/r-ones") == await call(http, "DELETE", "/subjects/r-one") == [1]
    assert await call(http, "DELETE", "/subjects/r-one?permanent=true") == 42206


@pytest.mark.parametrize(
    ("level", "refused"),
    [
        ("NONE", ""),
        ("BACKWARD", "c"),
        ("BACKWARD_TRANSITIVE", "bc"),
        ("FORWARD", "ad"),
        ("FORWARD_TRANSITIVE", "abcd"),
        ("FULL", "acd"),
        ("FULL_TRANSITIVE", "abcd"),
    ],
)
async def test_each_level_checks_its_direction_and_its_versions(http, level, refused):
    history = [{"enum": [1]}, {"enum": [2, 3]}]
    candidates = {"a": [1, 2, 3], "b": [3, 2], "c": [2], "d": [1, 2, 3, 4]}
    for schema in history:
        await register(http, level, schema)
    assert await call(http, "PUT", f"/config/{level}", {"compatibility": level}) == {"compatibility": level}
    for name, values in candidates.items():
        new = {"enum": values}
        tested = await call(http, "POST", f"/compatibility/subjects/{level}/versions?verbose=true", {"schema": new})
        assert tested["is_compatible"] == (name not in refused), name
        for witness in tested["witnesses"]:
            old, text = history[witness["version"] - 1], witness["document"]
            assert is_valid(old, text) == (witness["direction"] == "BACKWARD") != is_valid(new, text)
    reply = await register(http, level, {"enum": candidates["c"]})
    assert reply.get("error_code") == (40901 if "c" in refused else None)
    assert (await register(http, level, history[0]))["version"] == 1


async def test_simultaneous_versions_are_held_to_each_other(http):
    await call(http, "PUT", "/config/rivals", {"compatibility": "FULL"})
    replies = await asyncio.gather(*(register(http, "rivals", {"const": n}) for n in range(4)))
    assert sorted(reply.get("error_code", 0) for reply in replies) == [0, 40901, 40901, 40901]


async def test_what_cannot_be_decided_is_registered_with_a_warning(http):
    await call(http, "PUT", "/config/unsure", {"compatibility": "BACKWARD"})
    await register(http, "unsure", 'start: "a" | "(" start ")"', schemaType="LARK")
    wider = {"schema": 'start: "a" | "b" | "(" start ")"', "schemaType": "LARK"}
    reply = await call(http, "POST", "/subjects/unsure/versions", wider)
    assert reply["version"] == 2 and "could not be decided" in reply["warnings"][0]
    assert "version 2 accepts b," in (await register(http, "unsure", 'start: "a"', schemaType="LARK"))["message"]


async def test_a_subjects_level_overrides_the_default(http):
    await register(http, "levels", {})
    for method, path, level, expected in (
        ("GET", "/config/levels", None, 40408),
        ("PUT", "/config", "SIDEWAYS", 42203),
        ("PUT", "/config", "FULL", {"compatibility": "FULL"}),
        ("GET", "/config/levels?defaultToGlobal=true", None, {"compatibilityLevel": "FULL"}),
        ("PUT", "/config/levels", "FORWARD", {"compatibility": "FORWARD"}),
        ("DELETE", "/config/levels", None, {"compatibilityLevel": "FORWARD"}),
        ("DELETE", "/config/nobody", None, 40401),
        ("DELETE", "/config", None, {"compatibilityLevel": "FULL"}),
        ("GET", "/config", None, {"compatibilityLevel": "NONE"}),
    ):
        assert await call(http, method, path, level and {"compatibility": level}) == expected, path


async def test_a_label_moves_and_stands_for_a_version(http):
    versions = [await register(http, "l", {"const": n}) for n in (1, 2)]
    for number in (2, 1):
        await call(http, "PUT", "/subjects/l/labels/production", {"version": number})
        assert await fetch(http, "/subjects/l/labels") == {"production": number}
        assert await fetch(http, "/subjects/l/versions/production") == versions[number - 1]
    assert await call(http, "DELETE", "/subjects/l/versions/1") == 42206
    assert (await register(http, "l-user", {"$ref": "registry:l/production"}))["error_code"] == 42201
    assert await call(http, "PUT", "/subjects/l/labels/production", {"version": 3}) == 40402
    for label in ("latest", "7", "a b"):
        assert await call(http, "PUT", f"/subjects/l/labels/{label}", {"version": 1}) == 42202
    assert (await call(http, "DELETE", "/subjects/l/labels/production"))["version"] == 1
    assert await fetch(http, "/subjects/l/labels") == {}
    assert await call(http, "GET", "/subjects/l/versions/production") == 42202


async def test_a_width_budget_refuses_a_version_and_says_where_it_is_wide(http):
    wide = {"type": "object", "properties": {"note": {"type": "string"}}}
    assert await call(http, "PUT", "/subjects/tight/budget", {"max_wide": 0}) == await fetch(
        http, "/subjects/tight/budget"
    )
    refusal = await register(http, "tight", wide)
    assert refusal["error_code"] == 42209 and "#/properties/note" in refusal["message"]
    assert (await register(http, "tight", {"enum": ["a", "b"]}))["version"] == 1
    await call(http, "DELETE", "/subjects/tight/budget")
    assert (await register(http, "tight", wide))["version"] == 2
    assert (await fetch(http, "/subjects/tight/versions/2/report"))["wide"][0]["place"] == "#/properties/note"


async def test_a_saved_file_is_the_version_that_clean_json_is(http):
    first = await register(http, "file", {"properties": {"é": {}, "a": {}}})
    for data in ('{"properties":\r\n {"é": {}, "a": {}}}'.encode("utf-16"), "properties:\n  é: {}\n  a: {}\n".encode()):
        response = await http.post("/subjects/file/versions", data=data, headers=FILE)
        assert (await response.json())["guid"] == first["guid"]
    broken = await http.post("/subjects/file/versions?schemaType=LARK", data=b'start: "a"\nrule: (\n', headers=FILE)
    assert (await broken.json()).items() >= {"error_code": 42201, "line": 2}.items()
    assert (await register(http, "file", {"not": 1}))["pointer"] == "/not"


async def test_a_check_stores_nothing_and_needs_only_a_read_key(http):
    before, reader = await fetch(http, "/subjects"), {"Authorization": "Bearer reader"}
    body = {"schema": "type: array\nitems: {type: integer}", "text": "[1,2]", "samples": 3, "whitespace": "compact"}
    checked = await (await http.post("/check", json=body, headers=reader)).json()
    assert checked["match"]["matches"] and len(checked["samples"]) == 3 and checked["report"]["states"]
    assert await fetch(http, "/subjects") == before
    assert (await fetch(http, "/info"))["inference_url"] == "http://localhost:1"


async def test_a_diff_shows_a_moved_reference_and_takes_a_schema_that_is_not_stored(http):
    for number in (1, 2):
        await register(http, "leaf", {"const": number})
        body = {"schema": {"$ref": "p.json"}, "references": [{"name": "p.json", "subject": "leaf", "version": number}]}
        await call(http, "POST", "/subjects/stem/versions", body)
    stored = await fetch(http, "/subjects/stem/versions/2/diff?from=1")
    posted = await call(http, "POST", "/subjects/stem/versions/1/diff", body)
    assert stored["diff"][-2:] == ["-reference p.json: leaf/1", "+reference p.json: leaf/2"]
    assert (posted["from"], posted["diff"][2:]) == (1, stored["diff"][2:])


async def test_compatibility_is_tested_at_any_level_and_a_caller_learns_whether_it_may_write(http):
    await register(http, "tested", {"enum": [1, 2]})
    path, body = "/compatibility/subjects/tested/versions", {"schema": {"const": 1}}
    found = [await call(http, "POST", path + query, body) for query in ("", "?level=FORWARD", "?level=BACKWARD")]
    assert [one["is_compatible"] for one in found] == [True, True, False]
    assert await call(http, "POST", f"{path}/1?level=SOME", body) == 42203
    for key in ("reader", "writer"):
        info = await (await http.get("/info", headers={"Authorization": f"Bearer {key}"})).json()
        assert info["may_write"] == (key == "writer")


async def test_every_route_needs_a_key_and_every_change_a_register_key(http):
    changes = 0
    for path, methods in (await fetch(http, "/openapi.json"))["paths"].items():
        for method in methods:
            is_change = method in ("put", "delete") or (method, path) == ("post", "/subjects/{subject}/versions")
            changes += is_change
            url = path.format(subject="s", version=1, id=1, guid=1, label="l")
            stranger, reader = [
                (await http.request(method, url, headers={"Authorization": f"Bearer {key}"})).status
                for key in ("wrong", "reader")
            ]
            assert (stranger, reader == 403) == (200 if path == "/health" else 401, is_change), (method, path)
    assert changes > 10


async def test_no_input_is_a_server_error(http):
    await register(http, "known", {})
    huge, odd = 10**40, ["\0", "\ud800", 10**40, -1, [], {"a": None}]
    bodies = [{name: value, "schema": {}} for name in ("version", "text", "seed", "compatibility") for value in odd[:3]]
    bodies += [{"schema": value, "schemaType": kind} for value in odd for kind in ("JSON", "REGEX")]
    bodies += [{"schema": {}, "references": [{"name": "a", "subject": "known", "version": 1, name: value}]}
               for name in ("name", "subject", "version") for value in odd[:3]]  # fmt: skip
    bodies += [{name: value} for name in ("version", "max_states", "text", "\ud800") for value in odd[:3]]
    for path, methods in (await fetch(http, "/openapi.json"))["paths"].items():
        for method, operation in methods.items():
            requests = [(name, {}, f"?offset={huge}&limit={huge}&deleted=true") for name in ("%00", "%ED%A0%80", huge)]
            requests += [(1, body, "") for body in bodies if "requestBody" in operation]
            for name, body, query in requests:
                for subject in {"known" if name == 1 else name, "known"} if method != "delete" else {name}:
                    url = path.format(subject=subject, version=name, id=name, guid=name, label=name) + query
                    assert (await http.request(method, url, json=body)).status < 500, (method, url, body)
    assert (await http.post("/check", data=b" " * (33 << 20))).status == 413
