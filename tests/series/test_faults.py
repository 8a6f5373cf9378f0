"""Kills a command, or takes its disk away, at seeded random moments. The next command must put it right."""

import contextlib
import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
import threading

import pytest

from forkctl import storage
from forkctl.errors import ForkctlError
from forkctl.series import rebase, sequence
from forkctl.series.apply import apply
from forkctl.series.checkout import journal, move
from forkctl.series.export import export
from forkctl.series.source import materialize, source_tree
from forkctl.series.status import series_status
from tests.series.world import commit, files_of, source

STEPS = {"subprocess.Popen", "os.rename", "os.remove", "os.mkdir"}
KILLS = 12
FULL_DISKS = 6


def first_apply(world):
    shutil.rmtree(world.checkout)
    shutil.rmtree(storage.cache_dir())
    return lambda: apply(world.fork)


def later_apply(world):
    world.list("pin.patch")
    return lambda: apply(world.fork)


def an_export(world):
    world.git("reset", "--hard", "HEAD~")
    commit(world.checkout, "Pad much more", {"src/kv.cpp": source("kv", l5="more")}, "--amend")
    commit(world.checkout, "New", {"new": "x\n"})
    return lambda: export(world.fork)


def a_rebase(world):
    world.advance(l3="merged")
    world.advance("server", l5="pin")
    commit(world.upstream, "Files", {"README": None, "docs/new": "x\n"})
    return lambda: rebase.start(world.fork, "master")


def a_rebase_with_a_conflict(world):
    world.advance(l5="theirs")

    def operation():
        if "stopped" not in series_status(world.fork).checkout:
            with contextlib.suppress(sequence.ConflictError):
                rebase.start(world.fork, "master")
        if "stopped" in series_status(world.fork).checkout:
            (world.checkout / "src/kv.cpp").write_text(source("kv", l5="both"))
            sequence.resume(world.fork)

    return operation


def a_materialize(world):
    dest = world.root / "built"
    materialize(source_tree(world.fork, []), dest)
    return lambda: materialize(source_tree(world.fork), dest)


def kill(delay):
    """A delay lets the kill land inside a git command."""
    if not delay:
        os.kill(os.getpid(), signal.SIGKILL)
    threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()


def fill_disk(_delay):
    """From now on, no write to a file succeeds, here or in git."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))


def in_child(operation, fault=None, at=0, delay=0):
    """Run the operation with a fault at its step `at`. Returns the exit status, the number of steps, and the
    step at which the journal was committed."""
    context = multiprocessing.get_context("fork")
    steps, decided = context.RawValue("i"), context.RawValue("i")

    def count(event, args):
        if event in STEPS:
            steps.value += 1
            if event == "os.rename" and str(args[1]).endswith("pending") and not decided.value:
                decided.value = steps.value
            if steps.value == at:
                fault(delay)

    def main():
        sys.addaudithook(count)
        with contextlib.suppress(*((ForkctlError, OSError) if fault else ())):
            operation()

    child = context.Process(target=main)
    child.start()
    child.join()
    return child.exitcode, steps.value, decided.value


@pytest.mark.slow
@pytest.mark.parametrize(
    "prepare", [first_apply, later_apply, an_export, a_rebase, a_rebase_with_a_conflict, a_materialize]
)
def test_faults_at_random_moments(world, tmp_path, prepare):
    operation = prepare(world)
    folders = {world.root: tmp_path / "fork", storage.cache_dir(): tmp_path / "cache"}
    for folder, backup in folders.items():
        folder.mkdir(exist_ok=True)
        shutil.copytree(folder, backup)

    def outcome():
        head = world.git("rev-parse", "HEAD", "upstream")
        return world.definition(), files_of(world.checkout), files_of(world.root / "built"), head

    before = world.definition()
    status, steps, decided = in_child(operation)
    assert status == 0
    expected = outcome()

    generator = random.Random(prepare.__name__)
    for number, fault in enumerate([kill] * KILLS + [fill_disk] * FULL_DISKS):
        for folder, backup in folders.items():
            shutil.rmtree(folder)
            shutil.copytree(backup, folder)
        if decided and number % 3 == 0:  # among the renames that follow the decision
            at = decided + generator.randint(0, 6)
        else:
            at = generator.randint(decided if decided and number % 3 == 1 else 1, steps - 5)
        status, _, _ = in_child(operation, fault, at, generator.choice([0, generator.uniform(0.001, 0.01)]))
        assert status == (-signal.SIGKILL if fault is kill else 0), (fault, at)

        series_status(world.fork)
        with journal.exclusive(world.fork):
            assert world.definition() in (before, expected[0]), (fault, at)
        operation()
        assert outcome() == expected, (fault, at)
        assert not world.git("status", "--short"), (fault, at)
        assert not list((world.checkout / ".git").rglob("*.lock")), (fault, at)
        world.git("fsck")


def test_work_done_after_an_interruption_is_saved(world, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    new = world.advance(l3="merged")
    stale = world.fork
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(move, "perform", interrupt)
        rebase.start(world.fork, "master")
    assert "interrupted" in series_status(world.fork).checkout
    (world.checkout / "README").write_text("mine")
    assert apply(stale).state.base == new
    assert world.git("show", f"{world.saved()[0]}:README") == "mine"
