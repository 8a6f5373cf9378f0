import shutil

import pytest

from forkctl.errors import InputError
from forkctl.measure.execute import lanes, resuming, schedule
from forkctl.measure.plan import matrix
from forkctl.measure.plan.experiment import Experiment


@pytest.fixture
def moved(faulty_build, small_gguf, tmp_path):
    """A folder with a build, a model and an empty run, after it was renamed."""
    before = tmp_path / "before"
    shutil.copytree(faulty_build, before / "builds/bin")
    shutil.copy(small_gguf, before / "m.gguf")
    (before / "any.gbnf").write_text("root ::= .+\n")
    keys = {
        "build": "builds/bin",
        "model": "m.gguf",
        "generate": 8,
        "rounds": 1,
        "args": "--grammar-file any.gbnf",
    }
    Experiment(matrix.load(None, keys, on_gpu=False), None, before).create(before / "results/run", [])
    (tmp_path / "elsewhere").mkdir()
    return before.rename(tmp_path / "elsewhere/after")


def test_a_run_resumes_where_its_folder_has_moved(moved):
    folder = resuming.reopen(moved / "results/run")
    schedule.measure(folder, [lanes.Lane()])
    (measurement,) = folder.read().measurements
    assert measurement.sample
    assert {str(moved / "builds/bin/llama-server"), str(moved / "m.gguf")} <= set(measurement.command)


@pytest.mark.parametrize("name", ["builds/bin/llama-server", "m.gguf"])
def test_another_file_in_the_same_place_is_not_taken_for_it(moved, name):
    with (moved / name).open("ab") as file:
        file.write(b"\n")
    with pytest.raises(InputError, match="is gone from"):
        resuming.reopen(moved / "results/run")
