"""Other systems, as far as Linux can stand in for them: forkctl sees their name, and lacks what they lack."""

import subprocess
import sys

import pytest

from tests.real import ROOT

RUN = ROOT / "tests/released/format1/run"
# The libraries are imported first, since they would look for the other system's own modules.
START = """
import os, signal, sys
import click, filelock, numpy, psutil, pydantic, pynvml, scipy.stats
sys.platform = sys.argv.pop(1)
del os.sched_getaffinity
if sys.platform == "win32":
    sys.modules.update(dict.fromkeys(["fcntl", "resource", "termios", "pwd"]))
    del signal.SIGHUP, signal.SIGKILL, signal.SIGPIPE, os.killpg
from forkctl.cli.main import main
main()
"""


def on(system, *words, status=0):
    done = subprocess.run([sys.executable, "-c", START, system, *words], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


@pytest.mark.slow
def test_results_are_read_on_windows(forkctl):
    assert "report" in on("win32", "--help").stdout and "--rounds" in on("win32", "run", "--help").stdout
    for words in (["report", RUN], ["compare", RUN, RUN]):
        done = on("win32", *words)
        assert (done.stdout, done.stderr) == (forkctl(*words).stdout, "")


@pytest.mark.slow
def test_what_is_unsupported_says_so_in_a_line():
    assert on("win32", "run", status=2).stderr.splitlines() == [
        "error: `forkctl run` needs Linux, such as in WSL; on Windows, `report` and `compare` work."
    ]
    assert "needs Linux; on macOS" in on("darwin", "verify", __file__, status=2).stderr
    assert on("darwin", "clean").stderr.startswith("warning: `forkctl clean` is untested on macOS.")
