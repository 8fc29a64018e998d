"""What the Dockerfile and the compose files say, carried out without Docker.

An image is a virtual environment that its `pip` steps fill. A container is a process with its service's command and
variables, on a loopback address of its own, so that even its ports stay as written.
"""

import json
import os
import random
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from functools import cache
from typing import NamedTuple

from benchmarks.processes import Program
from tests.support.databases import provided
from tests.support.paths import ROOT


def compose(*variants, **variables):
    """The services, as `docker-compose config` resolves them."""
    files = [f"--file={ROOT}/compose{variant}.yaml" for variant in ("", *variants)]
    command = [provided("TEST_COMPOSE"), *files, f"--env-file={os.devnull}", "config", "--format=json"]
    return json.loads(subprocess.check_output(command, env=variables))["services"]


class Stage(NamedTuple):
    steps: list

    def all(self, word):
        return [rest for first, rest in self.steps if first == word]

    @property
    def environment(self):
        return dict(pair.split("=", 1) for line in self.all("ENV") for pair in shlex.split(line))

    def command(self, override):
        return json.loads(self.all("ENTRYPOINT")[-1]) + (override or json.loads(self.all("CMD")[-1]))


@cache
def stages():
    found = {}
    for word, rest in re.findall(r"^([A-Z]+) (.*)", (ROOT / "Dockerfile").read_text(), re.MULTILINE):
        if word == "FROM":
            parent, _, name = rest.split()
            stage = found[name] = Stage(list(found[parent].steps) if parent in found else [])
        else:
            stage.steps.append((word, rest))
    return found


class Images:
    def __init__(self, folder):
        self.folder, self._source = folder, folder / "src"
        ignored = [pattern.removeprefix("**/") for pattern in (ROOT / ".dockerignore").read_text().split()]
        shutil.copytree(ROOT, self._source, ignore=shutil.ignore_patterns(*ignored))

    def programs(self, target):
        home, stage = self.folder / target, stages()[target]
        if not home.exists():
            subprocess.run([sys.executable, "-m", "venv", home], check=True)
            if target == "decode":  # It borrows this environment's torch, which is GBs to download.
                next(home.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text(
                    sysconfig.get_path("purelib")
                )
            variables = {
                **os.environ,
                **stage.environment,
                "PATH": f"{home}/bin:{os.environ['PATH']}",
                "PYTHONPATH": "",
            }
            for step in stage.all("RUN"):
                if step.startswith("pip "):
                    subprocess.run(step.replace("/src", str(self._source)), shell=True, check=True, env=variables)
        return home / "bin"


class Containers:
    """PostgreSQL's image is not ours, so the server at `database_url` stands in for it."""

    def __init__(self, images, services, folder, database_url):
        self._images, self._services, self._folder, self._database_url = images, services, folder, database_url
        network = f"127.{random.randrange(1, 250)}.{random.randrange(250)}"
        self.addresses = {name: f"{network}.{place}" for place, name in enumerate(services, 1)}

    def url(self, name, port):
        return f"http://{self.addresses[name]}:{port}"

    def start(self, name):
        service = self._services[name]
        stage, programs = stages()[service["build"]["target"]], self._programs(name)
        variables = {
            key: self._local(name, value) for key, value in (stage.environment | service.get("environment", {})).items()
        }
        first, *rest = (self._local(name, word) for word in stage.command(service.get("command")))
        return Program(
            [programs / first, *rest], self._folder / f"{name}.log", variables | {"PYTHONPATH": ""}, cwd=self._folder
        )

    def is_healthy(self, name):
        _, first, *rest = self._services[name]["healthcheck"]["test"]
        command = [self._programs(name) / first, *(word.replace("127.0.0.1", self.addresses[name]) for word in rest)]
        return subprocess.run(command, capture_output=True).returncode == 0

    def _programs(self, name):
        return self._images.programs(self._services[name]["build"]["target"])

    def _local(self, name, text):
        if text == "postgresql://{0}@postgres:5432/{0}".format(
            self._services["postgres"]["environment"]["POSTGRES_USER"]
        ):
            return self._database_url
        text = re.sub(r"(?<=//)[\w-]+(?=:)", lambda host: self.addresses.get(host[0], host[0]), text)
        text = text.replace("0.0.0.0", self.addresses[name])
        # Kernels take a minute to compile, so the containers share them.
        return re.sub("^/data", str(self._images.folder if text == "/data/kernels" else self._folder / name), text)
