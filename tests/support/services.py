"""Real services on loopback: inside the test's event loop, or as the command that users run."""

import asyncio
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import asynccontextmanager, contextmanager, suppress

import openai
from aiohttp.test_utils import TestClient, TestServer
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.processes import free_port as free_port
from compiler_service.service import compiler_service

COMMAND = [sys.executable, "-m", "guiderail"]


@asynccontextmanager
async def registry(folder, **settings):
    async with (
        compiler_service(**{"data_dir": folder, "link": f"ipc://{folder}/link", **settings}) as app,
        TestClient(TestServer(app)) as http,
    ):
        yield http


async def eventually(condition, seconds=20):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.02)


class Served:
    def __init__(self, model, folder, *flags, key=None):
        self.key = key
        port, registry_port = free_port(), free_port()
        self.url, self.registry_url = f"http://127.0.0.1:{port}", f"http://127.0.0.1:{registry_port}"
        self.log = folder / "serve.log"
        arguments = ["serve", "--model", model, "--port", port, "--registry-port", registry_port, "--data-dir", folder]
        with self.log.open("w") as log:
            self.process = subprocess.Popen([*COMMAND, *map(str, arguments), *flags], stdout=log, stderr=log)
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key or "none", max_retries=0, _strict_response_validation=True
        )

    def wait(self, condition, seconds=200):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and self.process.poll() is None:
            with suppress(OSError):
                if condition():
                    return
            time.sleep(0.05)
        raise AssertionError(self.log.read_text())

    def wait_until_ready(self):
        self.wait(lambda: get(f"{self.registry_url}/health") == "" and self.metric("compiler_connected"))

    def metric(self, name, **labels):
        families = text_string_to_metric_families(get(f"{self.url}/metrics", self.key))
        samples = (sample for family in families for sample in family.samples if sample.name == f"guiderail_{name}")
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


@contextmanager
def serve(model, folder, *flags, key=None):
    """`key` is for its own calls, if the flags ask for one."""
    served = Served(model, folder, *flags, key=key)
    try:
        served.wait_until_ready()
        yield served
    finally:
        served.process.send_signal(signal.SIGCONT)  # In case a test has stopped it.
        served.process.send_signal(signal.SIGINT)
        served.process.wait(30)


def get(url, key=None):
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {key}"} if key else {})
    with urllib.request.urlopen(request, timeout=30) as response:
        return response.read().decode()
