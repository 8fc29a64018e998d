"""The oldest release of each library that pyproject.toml allows, under the tests that lean on libraries most."""

import os
import subprocess
import sysconfig
import tomllib
import venv

import pytest
from packaging.requirements import Requirement

from tests.support.paths import ROOT

pytestmark = pytest.mark.slow

TESTS = """
    compiler_service/frontends/json_schema/test_documents.py compiler_service/frontends/test_lark.py
    compiler_service/frontends/test_saved_files.py
    releases/test_data.py::test_its_registry_is_taken_up
    decode_service/checkpoint/test_checkpoints.py decode_service/models/test_logits.py::test_each_family
    guiderail/test_arguments.py guiderail/test_commands.py shared/http/test_access.py
"""


def requirements():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    found = map(Requirement, [*project["dependencies"], *extras["compiler"], *extras["serve"]])
    return [one for one in found if one.name != "guiderail" and (not one.marker or one.marker.evaluate())]


def lowest(requirement):
    (version,) = (bound.version for bound in requirement.specifier if bound.operator == ">=")
    return f"{requirement.name}[{','.join(requirement.extras)}]=={version}"


@pytest.mark.timeout(900)
def test_the_lowest_versions_work_together(tmp_path):
    # The new environment borrows from this one, so pip fetches only what differs. That is never torch, whose lower
    # bound follows constraints.txt, nor Numba, whose compiled kernels can thus be reused.
    venv.create(tmp_path)
    next(tmp_path.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python, options = tmp_path / "bin" / "python", ["--quiet", "--no-compile", "--only-binary=:all:"]
    subprocess.run([python, "-m", "pip", "install", *options, *map(lowest, requirements())], check=True)
    tests = [f"tests/{name}" for name in TESTS.split()]
    plugins = ["--disable-plugin-autoload", "-p", "asyncio", "-p", "timeout"]  # A newer library may have had its own.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / "migrations", ROOT / "shared")))}
    subprocess.run([python, "-m", "pytest", "--quiet", *plugins, *tests], cwd=ROOT, env=environment, check=True)
