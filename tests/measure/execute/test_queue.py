"""Slurm's programs fail here in ways that a real cluster cannot be made to."""

import os

import pytest

from forkctl.errors import ForkctlError, InputError
from forkctl.measure.execute import queue, slurm


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(queue, "_POLL_SECONDS", 0)

    def write(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\ncd '{tmp_path}'\n{script}\n")
        (tmp_path / name).chmod(0o755)

    return write


def test_a_failing_squeue_is_given_up_with_its_own_words(program):
    program("squeue", "echo Unable to contact slurm controller >&2; exit 1")
    with pytest.raises(ForkctlError, match=r"(?s)10 times in a row.*Unable to contact"):
        queue.wait_for(["7"])


def test_failures_between_answers_do_not_add_up(program, tmp_path):
    program(
        "squeue",
        'echo >>calls; n=$(wc -l <calls); [ $((n % 8)) = 0 ] || exit 1; [ "$n" = 24 ] || echo 7 None',
    )
    queue.wait_for(["7"])
    assert len((tmp_path / "calls").read_text()) == 24


@pytest.mark.parametrize(
    ("partition", "cpus"), [(None, 16), ("big", 128), ("big,small", 128), ("none", None)]
)
def test_the_largest_node_is_of_the_partition_asked_for(program, partition, cpus):
    program("sinfo", "printf 'small* 8\\nsmall* 16\\nbig 128\\n'")
    assert queue.largest_node(partition) == cpus


@pytest.mark.parametrize("name", ["a\necho b", "a\rb", "100%j", "a\\b"])
def test_a_folder_that_would_change_the_batch_script_is_refused(tmp_path, name):
    with pytest.raises(InputError, match="Slurm cannot write to"):
        slurm.require_usable(tmp_path / name)


@pytest.mark.parametrize(
    "keys",
    [
        {"account": "a\necho b"},
        {"options": {"comment": "a\nb"}},
        {"options": {"a\nb": True}},
        {"options": {"output": "x"}},
    ],
)
def test_so_is_such_an_option(keys):
    with pytest.raises(InputError):
        slurm.Cluster(**keys)
