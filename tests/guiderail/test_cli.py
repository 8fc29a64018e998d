import os
import signal
import socket
import subprocess
import sys

import openai
import psutil
import pytest

from benchmarks.processes import free_port
from tests.support.services import COMMAND, get, serve


def run(*arguments, **environment):
    variables = {"GUIDERAIL_PORT": free_port(), "GUIDERAIL_REGISTRY_PORT": free_port(), **environment}
    variables = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    return subprocess.run([*COMMAND, *map(str, arguments)], env=variables, capture_output=True, text=True, timeout=200)


def descendant(served, name):
    return next(child for child in psutil.Process(served.process.pid).children(True) if name in child.cmdline())


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("command", "variable"),
    [("serve", "PORT"), ("serve", "REGISTRY_PORT"), ("decode", "PORT"), ("compiler", "REGISTRY_PORT")],
)
def test_a_port_in_use_is_one_line(command, variable, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run(command, "--data-dir", tmp_path, **{f"GUIDERAIL_{variable}": port})
    assert (result.returncode, result.stderr) == (1, f"guiderail: port {port} on 127.0.0.1 is already in use\n")


@pytest.mark.parametrize(
    ("arguments", "needed"),
    [
        (["serve", "--host", "0.0.0.0"], "--api-key"),
        (["decode", "--host", "::"], "--api-key"),
        (["compiler", "--host", "0.0.0.0"], "--api-key"),
        (["compiler", "--link", "tcp://*:5570", "--api-key", "k"], "--link-key"),
    ],
)
def test_listening_beyond_loopback_needs_keys_or_a_flag(arguments, needed, tmp_path):
    # Should the check be missing, the data folder still keeps the service from starting.
    (tmp_path / "file").touch()
    result = run(*arguments, "--data-dir", tmp_path / "file")
    assert result.returncode == 1 and needed in result.stderr and "--allow-unauthenticated" in result.stderr


def test_an_unknown_model_is_one_line(tmp_path):
    result = run("serve", "--model", "nobody/nothing", "--data-dir", tmp_path, HF_HUB_OFFLINE=1)
    (line,) = (line for line in result.stderr.splitlines() if '"level": "INFO"' not in line)
    assert result.returncode == 1
    assert line.startswith("guiderail: cannot load model 'nobody/nothing'")


def test_the_command_line_loads_no_service():
    check = "import sys, guiderail.cli; assert not {'torch', 'numpy', 'guiderail_shared', 'aiohttp'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


@pytest.mark.slow
def test_the_services_outlive_a_killed_compiler_and_all_end_on_ctrl_c(tiny_model, tmp_path):
    with serve(tiny_model, tmp_path) as served:

        def complete(regex):
            return (
                served.client.completions.create(model=str(tiny_model), prompt="a", extra_body={"regex": regex})
                .choices[0]
                .text
            )

        assert complete("known") == "known"
        served.process.send_signal(signal.SIGSTOP)  # Keeps it from starting the compiler again.
        descendant(served, "compiler").kill()
        served.wait(lambda: not served.metric("compiler_connected"))
        assert (get(f"{served.url}/health"), complete("known")) == ("", "known")
        with pytest.raises(openai.InternalServerError, match="compiler cannot be reached"):
            complete("new")
        served.process.send_signal(signal.SIGCONT)
        served.wait_until_ready()
        assert complete("new") == "new"
        processes = psutil.Process(served.process.pid).children(True)
    assert served.process.returncode == 0
    assert len(processes) >= 4 and all(map(has_ended, processes))
    assert "Traceback" not in served.log.read_text()


@pytest.mark.slow
def test_a_dead_engine_fails_its_requests_and_ends_the_service(tiny_model, tmp_path):
    with serve(tiny_model, tmp_path) as served:
        engine = descendant(served, "decode_service.processes.rank")
        processes = psutil.Process(served.process.pid).children(True)
        engine.suspend()
        stream = served.client.completions.create(model=str(tiny_model), prompt="a", stream=True)
        engine.kill()
        with pytest.raises(openai.APIError, match="engine has ended"):
            list(stream)
        with pytest.raises(OSError, match="503"):
            get(f"{served.url}/health")
        assert served.process.wait(20) == 1
    assert "guiderail: the engine has ended" in served.log.read_text().splitlines()
    assert all(map(has_ended, processes))


@pytest.mark.slow
def test_the_services_end_with_a_supervisor_that_is_killed(tiny_model, tmp_path):
    with serve(tiny_model, tmp_path, "--tp", "2") as served:
        assert served.client.completions.create(model=str(tiny_model), prompt="a", max_tokens=2).usage.total_tokens
        processes = psutil.Process(served.process.pid).children(True)
        served.process.kill()
        psutil.wait_procs(processes, timeout=10)
        assert all(map(has_ended, processes))
