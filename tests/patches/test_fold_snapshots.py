"""Whoever reads a delta net's snapshots gets the same bytes, whether they were folded or written in full."""

import os
import subprocess

import pytest

from tests.patches import drafting_models
from tests.patches.serving import PLACEMENT, Talk, fast_paths, on_gpu
from tests.real import serve

pytestmark = pytest.mark.slow

OFF = {"GGML_CUDA_FOLD_SNAPSHOTS": "0"}


@pytest.fixture(scope="module")
def session(compile_harness, shrunk):
    """What came out of each action, and how many steps left a state folded."""
    harness, model = compile_harness("folds_harness"), shrunk("qwen35-9b", layers=4)

    def run(*args, **env):
        command = [harness, model, *map(str, args)]
        *lines, last = subprocess.check_output(command, text=True, env=os.environ | env).splitlines()
        return lines, int(last.removeprefix("folded "))

    return run


@on_gpu
@pytest.mark.parametrize(
    ("args", "env"),
    [
        pytest.param((3, 1, 300), {}, id="three drafts"),
        pytest.param((7, 4, 300), {}, id="seven drafts of four sequences"),
        pytest.param((1, 3, 200), {}, id="one draft"),
        pytest.param((11, 2, 200), {}, id="more drafts than a step takes"),
        pytest.param((3, 3, 200, "watch"), {}, id="a callback"),
        pytest.param((3, 3, 200), {"GGML_CUDA_DEVICES": "2"}, id="two devices"),
        pytest.param((3, 3, 200), {"GGML_CUDA_STREAM_PORTABLE": "1"}, id="as Ampere"),
    ],
)
def test_folding_changes_no_bit(session, args, env):
    (folded, n_folded), (whole, n_unwanted) = session(*args, **env), session(*args, **env, **OFF)
    assert folded == whole
    assert n_folded >= 20 and n_unwanted == 0


@on_gpu
def test_a_server_with_mtp_gives_the_same_probabilities_and_names_the_path(builds, tmp_path):
    model = drafting_models.write(tmp_path / "model.gguf", "qwen35-9b", 2, 10)

    def talk_with(env):
        flags = ["--spec-type", "draft-mtp", "-c", 2048, "-np", 3, *PLACEMENT]
        with serve(builds[0], model, tmp_path, *flags, env=env) as (_, server):
            talk, ask = Talk(server), {"n_predict": 60, "n_probs": 2, "temperature": 0.3}
            first = talk.all(prompt=[400, 500], **ask)
            second = talk.all(
                prompt=[400, 500, *(each["tokens"][0] for each in first[:-1]), *[600] * 20], **ask
            )
            several = talk.at_once([[700], [800], [900]], **ask)
            return [first, second, *several], dict(fast_paths(server.log))["fold-snapshots"]

    (folded, said_on), (whole, said_off) = talk_with({}), talk_with(OFF)
    assert folded == whole
    assert all(0 < events[-1]["draft_n_accepted"] < events[-1]["draft_n"] for events in folded)
    assert (said_on, said_off) == ("on", "off (GGML_CUDA_FOLD_SNAPSHOTS=0)")


def test_the_session_repeats_and_does_all_that_it_should(session):
    lines, _ = session(3, 3, 80, "watch")
    assert session(3, 3, 80, "watch")[0] == lines

    words = {word for line in lines for word in line.split()}
    assert words >= {
        "back0",
        "back1",
        "back2",
        "back3",
        "save:",
        "restore",
        "all:",
        "fork",
        "checkpoint",
        "seen",
    }
