"""The README's commands, as they stand. Variables pick the small model and free ports."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest

from tests.support.models import SMALL_MODEL
from tests.support.paths import ROOT
from tests.support.schemas import is_valid
from tests.support.services import free_port, get


@pytest.mark.slow
def test_the_first_screen_gets_two_valid_replies(tmp_path):
    start, commands, script = re.findall(r"```\w+\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    port, registry_port = free_port(), free_port()
    url, registry_url = f"http://127.0.0.1:{port}", f"http://127.0.0.1:{registry_port}"
    settings = {"PORT": port, "REGISTRY_PORT": registry_port, "URL": url, "REGISTRY_URL": registry_url}
    settings |= {"MODEL": SMALL_MODEL, "SERVED_MODEL_NAME": re.search('model="(.*)"', script)[1], "DATA_DIR": tmp_path}
    variables = {name: value for name, value in os.environ.items() if name not in ("MAKEFLAGS", "ARGS")}
    options = {"cwd": ROOT, "env": variables | {f"GUIDERAIL_{name}": str(one) for name, one in settings.items()}}
    with subprocess.Popen(start.split(), start_new_session=True, **options) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):
                    if get(f"{url}/health") == get(f"{registry_url}/health"):
                        break
                time.sleep(0.2)
            printed = [subprocess.check_output(["sh", "-ec", line], **options) for line in commands.splitlines()]
            script = script.replace("http://127.0.0.1:8000", url)
            printed.append(subprocess.check_output([sys.executable, "-c", script], **options))
        finally:
            os.killpg(server.pid, signal.SIGINT)
    assert printed[0].splitlines()[0] == b"ticket/1"
    assert all(is_valid(json.loads((ROOT / "examples/ticket.json").read_text()), one.decode()) for one in printed[-2:])


def test_links_in_the_docs_lead_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", re.sub("`[^`]*`", "", page.read_text())):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            slugs = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert not anchor or anchor in slugs, (page.name, path, anchor)
