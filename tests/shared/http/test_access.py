"""What a browser can make a server without keys do."""

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from guiderail_shared.http.access import Access, protect

FRIEND = "https://friend.example"


@pytest.fixture
async def http():
    async def done(_request):
        return web.Response()

    app = web.Application()
    app.add_routes([web.post("/change", done), web.get("/change", done), web.get("/", done)])
    protect(app, Access(origins=[FRIEND], hosts=["decode"]), open_paths={"/"})
    async with TestClient(TestServer(app)) as client:
        yield client


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "decode:8000"}, 200),
        ({"Origin": FRIEND, "Sec-Fetch-Site": "cross-site"}, 200),
        ({"Origin": "https://other.example", "Content-Type": "text/plain"}, 403),
        ({"Origin": f"{FRIEND}.other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Host": "rebound.example", "Origin": "http://rebound.example", "Sec-Fetch-Site": "same-origin"}, 403),
        ({"Host": "localhost.rebound.example"}, 403),
    ],
)
async def test_only_programs_its_own_pages_and_allowed_sites_get_in(http, headers, status):
    for method in ("GET", "POST"):
        assert (await http.request(method, "/change", headers=headers)).status == status
    assert (await http.get("/", headers=headers)).status == 200


async def test_only_an_allowed_site_passes_a_preflight(http):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    allowed = await http.options("/change", headers={"Origin": FRIEND, **asking})
    assert allowed.ok and allowed.headers["Access-Control-Allow-Origin"] == FRIEND
    assert allowed.headers["Access-Control-Allow-Headers"] == "authorization"
    refused = await http.options("/change", headers={"Origin": "https://other.example", **asking})
    assert refused.status == 403 and "Access-Control-Allow-Origin" not in refused.headers
