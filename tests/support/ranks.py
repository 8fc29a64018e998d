"""Programs that run as two ranks on gloo."""

import os
import subprocess
import sys

import torch
from torch import distributed

from tests.support.paths import ROOT


def run_on_two_ranks(module, folder, *arguments):
    """Run a module that calls `join_ranks`, and expect it to end well on both."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    commands = ([sys.executable, "-m", module, rank, folder / "rendezvous", *arguments] for rank in "01")
    ranks = [subprocess.Popen(command, cwd=ROOT, env=environment) for command in commands]
    try:
        assert [rank.wait() for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def join_ranks():
    """Meet the other rank. Returns this one's number, and then the program's arguments."""
    _, rank, rendezvous, *arguments = sys.argv
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{rendezvous}", world_size=2, rank=int(rank))
    return int(rank), *arguments
