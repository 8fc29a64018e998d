"""Guiderail as pip installs it, beside a user's own packages called `shared` and `migrations`."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import time
import venv
import zipfile
from pathlib import Path

import pytest

from benchmarks.processes import Program, answers, free_port
from tests.support.paths import ROOT

pytestmark = pytest.mark.slow

LIBRARY = """
from compiler_service import compile_grammar
from {} import Matcher, Vocabulary

matcher = Matcher(compile_grammar("b", "regex"), Vocabulary([b"", b"a", b"b"], [0]))
print(bin(matcher.mask()[0]))
"""
# It does what the finder of a setuptools editable install does.
FINDER = """
import sys
from importlib.util import spec_from_file_location

class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        return spec_from_file_location(name, {!r}) if name == "shared" else None

sys.meta_path.append(Finder)
"""


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


class Environment:
    """A new virtual environment that has Guiderail alone."""

    def __init__(self, home, requirement):
        venv.create(home, symlinks=True)
        self.python, self.script = home / "bin" / "python", home / "bin" / "guiderail"
        self.site_packages = next(home.glob("lib/*/site-packages"))
        pip("--python", self.python, "install", "--no-deps", "--no-compile", requirement)

    def borrow_libraries(self):
        """Link to this environment's libraries, but not to its own install of Guiderail."""
        for path in Path(sysconfig.get_path("purelib")).iterdir():
            if not ("guiderail" in path.name or path.name in ("shared.py", "__pycache__") or path.suffix == ".pth"):
                (self.site_packages / path.name).symlink_to(path)

    def borrow_kernels(self):
        """Copy what Numba has compiled in the checkout, which saves a minute. It goes by a source's time and size."""
        for installed, package in (("decode_service", ROOT), ("guiderail_shared", ROOT / "shared")):
            for cached in (package / installed).rglob("*.nb[ic]"):
                source = cached.parents[1] / f"{cached.name.partition('.')[0]}.py"
                if source.exists():
                    copy = self.site_packages / cached.relative_to(package)
                    copy.parent.mkdir(exist_ok=True)
                    shutil.copy(cached, copy)
                    shutil.copystat(source, copy.parents[1] / source.name)

    def output_of(self, program, folder, path=""):
        variables = os.environ | {"PYTHONPATH": str(path)}
        return subprocess.check_output([self.python, "-c", program], cwd=folder, env=variables, text=True).strip()


class Project:
    """A user's working folder and `PYTHONPATH`. Each has both packages, whose files leave a mark and fail if run."""

    def __init__(self, home):
        self.folder, self.path, self.mark = home / "work", home / "path", home / "mark"
        trap = f"open({str(self.mark)!r}, 'a').write(__file__)\nraise RuntimeError(__file__)\n"
        names = "shared/__init__.py", "migrations/__init__.py", "migrations/env.py", "migrations/versions/0001_own.py"
        for folder in (self.folder, self.path):
            write(folder, dict.fromkeys(names, trap))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A new git repository of the working tree's files."""
    folder = tmp_path_factory.mktemp("source") / "guiderail"
    ignored = [pattern.removeprefix("**/") for pattern in (ROOT / ".dockerignore").read_text().split()]
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(*ignored))
    settings = "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    for command in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--message=All"]):
        subprocess.run(["git", *settings, *command], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def wheel(source):
    pip("wheel", "--no-deps", "--wheel-dir", source.parent, source)
    return next(source.parent.glob("*.whl"))


@pytest.fixture(scope="module", params=["wheel", "git"])
def origin(request):
    return request.param


@pytest.fixture(scope="module")
def installed(origin, source, wheel, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp(origin), wheel if origin == "wheel" else f"git+{source.as_uri()}")
    environment.borrow_libraries()
    environment.borrow_kernels()
    return environment


def test_the_wheel_has_no_folder_that_a_user_might(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name.partition("/")[0] for name in archive.namelist() if ".dist-info/" not in name}
    assert names == {
        *("compiler_service", "decode_service", "guiderail", "guiderail_migrations", "guiderail_shared", "shared.py")
    }


def test_the_services_and_every_command_work_beside_a_users_packages(installed, origin, tiny_model, tmp_path):
    project, port, registry_port = Project(tmp_path), free_port(), free_port()
    urls = {"GUIDERAIL_URL": f"http://127.0.0.1:{port}", "GUIDERAIL_REGISTRY_URL": f"http://127.0.0.1:{registry_port}"}
    variables = os.environ | urls | {"PYTHONPATH": str(project.path)}
    write(project.folder, {"seven.json": '{"const": 7}', "rows.txt": "one\ntwo\n"})
    script, module = [installed.script], [installed.python, "-m", "guiderail"]

    def run(launcher, line):
        command = [*launcher, *line.split(), "--json"]
        return json.loads(subprocess.check_output(command, cwd=project.folder, env=variables))

    # `serve` runs the commands `compiler` and `decode`.
    flags = "--model", tiny_model, "--port", port, "--registry-port", registry_port, "--data-dir", tmp_path / "data"
    command = [*(script if origin == "wheel" else module), "serve", *flags]
    with Program(command, tmp_path / "serve.log", variables, cwd=project.folder) as server:
        while not all(answers(f"{url}/health") for url in urls.values()):
            assert server.process.poll() is None, server.log.read_text()
            time.sleep(0.1)
        for subject, launcher in (("a", script), ("b", module)):
            assert run(launcher, "check seven.json --text 7")["match"]["matches"]
            assert run(launcher, f"schema register {subject} seven.json")["version"] == 1
            assert run(launcher, f"schema label {subject} live 1")["label"] == "live"
            assert run(launcher, "schema list") == [subject]
            assert run(launcher, f"schema show {subject} live")["version"] == 1
            assert run(launcher, f"schema diff {subject} 1")["diff"] == []
            assert run(launcher, f"generate Hello --registry {subject}/live")["text"] == "7"
            summary = run(launcher, f"batch rows.txt --registry {subject}/1 -o {subject}.csv")
            assert summary["ok"] + summary["overruled"] == 2  # A random model may wish for a digit after the 7.
            assert run(launcher, "bench rows.txt --schema seven.json --max-tokens 4")["constrained"]["failed"] == 0
            assert run(launcher, f"schema delete {subject} --yes") == {"deleted": [1]}
    assert not project.mark.exists()


def test_the_library_works_beside_a_users_packages(installed, tmp_path):
    project = Project(tmp_path)
    assert installed.output_of(LIBRARY.format("guiderail_shared"), project.folder, project.path) == "0b100"
    assert not project.mark.exists()


def test_shared_is_guiderails_where_the_user_has_no_such_package(installed, tmp_path):
    (tmp_path / "shared").mkdir()  # A folder of data is no package.
    mask, file = installed.output_of(
        LIBRARY.format("shared") + "import shared; print(shared.__file__)", tmp_path
    ).split()
    assert mask == "0b100" and Path(file).parent == installed.site_packages


@pytest.mark.parametrize(
    ("place", "has_init"),
    [(place, True) for place in ("site-packages", "pth", "finder")]
    + [(place, False) for place in ("site-packages", "pth", "working folder")],
)
def test_a_users_shared_imports_with_guiderail_and_after_it_is_removed(wheel, place, has_init, tmp_path):
    base = Environment(tmp_path / "venv", wheel)  # It has no NumPy, like an install with no extra.
    folder = {"site-packages": base.site_packages, "working folder": tmp_path}.get(place, tmp_path / "theirs")
    files = {"shared/own.py": "NAME = 'own'", "shared/inner/more.py": "from ..own import NAME"}
    write(folder, files | ({"shared/__init__.py": "from .own import NAME as Matcher"} if has_init else {}))
    if place == "pth":
        write(base.site_packages, {"theirs.pth": str(folder)})
    if place == "finder":
        finder = FINDER.format(str(folder / "shared" / "__init__.py"))
        write(base.site_packages, {"theirs_finder.py": finder, "theirs.pth": "import theirs_finder"})
    program = "from shared import own; import shared.inner.more; print(own.NAME, shared.inner.more.NAME"
    program += ", shared.Matcher)" if has_init else ")"
    assert base.output_of(program, tmp_path).split() == ["own"] * (2 + has_init)
    pip("--python", base.python, "uninstall", "--yes", "guiderail")
    assert not base.script.exists() and base.output_of(program, tmp_path).split() == ["own"] * (2 + has_init)
