"""Short runs of `python -m scripts.simulate`. Each is a process, since a run patches kvmesh."""

import functools
import os
import re
import subprocess
import sys

import pytest

from tests.simulation.planted import PLANTED
from tests.support import fork_server


def simulate(*arguments, **environment):
    """The exit status and the output."""
    command = [sys.executable, "-m", "scripts.simulate", *map(str, arguments)]
    options = {"env": os.environ | environment, "stdout": subprocess.PIPE, "text": True}
    with fork_server.Popen(command, **options) as process:
        output, _ = process.communicate(timeout=280)
    return process.returncode, output


@pytest.mark.parametrize("faults", [600, pytest.param(2000, marks=pytest.mark.slow)])
def test_faults_change_no_token_lose_no_block_and_leave_no_request_hanging(faults):
    status, output = simulate("--faults", faults, "--seed", faults)
    assert status == 0, output
    assert f"\n{faults:,} faults: " in output
    for what in "completed", "hand-offs", "failed hand-offs", "failovers", "loads from host":
        assert re.search(rf"[1-9][\d,]* {what}", output), output


@functools.cache
def search_for(bug):
    return simulate("--faults", 4000, "--plant", bug, "--trace")


@pytest.mark.parametrize("bug", PLANTED)
def test_a_planted_bug_is_caught(bug):
    status, output = search_for(bug)
    assert status == 1 and f"FAILED, {PLANTED[bug].problem}" in output, output[-2000:]


def test_a_failing_seed_replays_exactly_in_a_process_with_other_hashes():
    _, found = search_for("forget-oldest-request")
    _, _, *arguments = found.rpartition("Replay it with: python")[2].split()
    status, replayed = simulate(*arguments, PYTHONHASHSEED="1")
    assert status == 1 and replayed.count(" FAULT: ") > 10
    assert found.endswith(replayed)
