"""The services behind the console, and steps that its tests share. `CONSOLE_SHOTS` names a folder for screenshots."""

import os
import shutil
import socket
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx2
import pytest

from benchmarks.processes import Program, answers, free_port
from guiderail.exchanges import subject_url
from tests.support.services import COMMAND

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKS = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="there is no Chromium on the PATH")]
MARKUP = '<img src=x id="planted"><script>document.title="run"</script>'
SUBJECT = '<b id="planted">a%b/c'
OLD = {"type": "object", "properties": {"2": {"const": MARKUP}, "1": {"const": 10**20 + 1}}, "required": ["2", "1"]}
NEW = {**OLD, "properties": {**OLD["properties"], "why": {"type": "string"}}, "required": ["2", "1", "why"]}


class Fleet:
    """A compiler and its decoders. The console generates on the first."""

    def __init__(self, stack: ExitStack, model, folder, count=2):
        link, own, *ports = (free_port() for _ in range(count + 2))
        self.url, self.decoder_urls = f"http://127.0.0.1:{own}", [f"http://127.0.0.1:{port}" for port in ports]
        self.names = [f"{socket.gethostname()}/127.0.0.1:{port}" for port in ports]
        common = "--link", f"tcp://127.0.0.1:{link}", "--api-key", "reader", "--register-key", "writer"

        def start(name, *flags):
            line = [*COMMAND, *flags, *common, "--data-dir", folder / name]
            return stack.enter_context(Program(line, folder / f"{name}.log", {"OMP_NUM_THREADS": "1"}))

        self.compiler = start("compiler", "compiler", "--registry-port", own, "--inference-url", self.decoder_urls[0])
        flags = "decode", "--model", model, "--served-model-name", "tiny", "--allowed-origins", self.url
        self.decoders = [start(str(port), *flags, "--port", port) for port in ports]
        for program, url in zip([self.compiler, *self.decoders], [self.url, *self.decoder_urls], strict=True):
            program.wait_for(lambda url=url: answers(f"{url}/health"))

    def call(self, method, subject, path="", body=None):
        url = subject_url(self.url, subject) + path
        return httpx2.request(method, url, json=body, auth=("", "writer"), timeout=100).raise_for_status().json()

    def register(self, subject, *schemas, **fields):
        for schema in schemas:
            self.call("POST", subject, "/versions", {"schema": schema, **fields})

    def label(self, subject, version):
        self.call("PUT", subject, "/labels/production", {"version": version})


@contextmanager
def hanging(program):
    """Stop all of a program's processes, and resume them afterwards."""
    family = program.family()
    try:
        for process in family:
            process.suspend()
        yield
    finally:
        for process in family:
            process.resume()


def held(page, pattern):
    """Hold back the page's requests to some URLs, and return the list to which their routes are added."""
    routes = []
    page.route(pattern, lambda route: routes.append(route))
    return routes


def go(page, address):
    page.evaluate("address => { location.hash = address }", address)


def give_key(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def look(page, name):
    """Check that nothing overflows a wide window or a narrow one, and take a screenshot of each if asked to."""
    for width in (320, 1200):
        page.set_viewport_size({"width": width, "height": 760})
        boxes = "html, dialog[open], section, aside, #editor"
        assert page.locator(boxes).evaluate_all("all => all.filter(one => one.scrollWidth > one.clientWidth)") == []
        if folder := os.environ.get("CONSOLE_SHOTS"):
            page.screenshot(path=Path(folder) / f"{name}-{width}.png", full_page=True)
