"""Every architecture that upstream's own test knows, as tiny models of several types, against the CPU.

`make gpu-test` runs the models on the GPU. Without one, their plans are checked. TEST_ARCHITECTURES is a regular
expression that narrows the choice.
"""

import functools
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.patches import logits
from tests.patches.serving import on_gpu

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

CHOSEN = os.environ.get("TEST_ARCHITECTURES", ".*")
# GeForce cards leave the batch products off. The larger two stand for those on which a user has turned them on.
CARDS = {
    "RTX 3050": {"GGML_CUDA_STREAM_PORTABLE": "1", "GGML_CUDA_STREAM_SMS": "20", "GGML_CUDA_BATCH": "0"},
    "RTX 3090": {"GGML_CUDA_STREAM_PORTABLE": "1", "GGML_CUDA_STREAM_SMS": "82"},
    "RTX 5090": {"GGML_CUDA_STREAM_KIB": "99", "GGML_CUDA_STREAM_SMS": "170"},
}


@pytest.fixture(scope="module")
def models(harnesses, tmp_path_factory):
    folder = tmp_path_factory.mktemp("architectures")
    refused = harnesses.write_tiny_models(folder, CHOSEN, logits.JOBS)
    made = sorted(folder.glob("*.gguf"))
    assert len(refused) < len(made) / 10, refused
    return made


@pytest.fixture(scope="module")
def decoded(builds, compile_harness, models, tmp_path_factory):
    """The logits of the models whose names match, from the fork or from stock."""
    harness = compile_harness("logits_harness")

    @functools.cache
    def run(names="*", placement="gpu", stock=False, again=False, **env):
        chosen = [model for model in models if model.match(f"{names}.gguf")]
        libraries, folder = builds[stock].program("llama-server").parent, tmp_path_factory.mktemp("logits")
        found = logits.collect(harness, libraries, chosen, folder, placement, env)
        assert len(found) >= 4 * len(chosen)
        return found

    return run


def faults(decoded, names, placement, fork_env, stock_env):
    def judge(names, **seed):
        fork = decoded(names, placement, **fork_env, **seed)
        stock = decoded(names, placement, stock=True, **stock_env, **seed)
        return logits.faults(fork, stock, decoded(names, "cpu", stock=True, **seed))

    return logits.lasting_faults(judge, names)


# Every architecture has a .q8 model, and those take the most fused steps.
@on_gpu
@pytest.mark.parametrize(
    ("names", "placement", "env"),
    [
        pytest.param("*", "gpu", {}, id="one device"),
        pytest.param("*.q8", "half", {}, id="partial offload"),
        pytest.param("*+experts.q8", "host-experts", {}, id="experts on the host"),
        pytest.param("*+experts.bf16", "host-experts", {}, id="BF16 experts on the host"),
        pytest.param("*.q8", "gpu", {"GGML_CUDA_DEVICES": "2"}, id="two devices"),
    ],
)
def test_the_fork_is_as_near_to_the_cpu_as_stock_is(decoded, names, placement, env):
    assert faults(decoded, names, placement, env, env) == {}


@on_gpu
@pytest.mark.parametrize("types", ["q8", "bf16"])
@pytest.mark.parametrize("card", CARDS)
def test_also_as_the_cards_that_users_have(decoded, card, types):
    assert faults(decoded, f"*.{types}", "gpu", CARDS[card], {}) == {}


@on_gpu
@pytest.mark.parametrize("change", [{"again": True}, {"GGML_CUDA_PDL": "0"}], ids=["again", "no overlap"])
def test_the_logits_are_the_same_bit_for_bit(decoded, change):
    assert logits.differing(decoded("*", "gpu"), decoded("*", "gpu", **change)) == []


def test_the_judge_tells_rounding_from_a_fault():
    random = np.random.default_rng(1)
    cpu = {case: random.normal(size=(9, 128)) for case in ("a.one", "a.slots", "b.one", "c.one")}

    def off_by(share):
        return {case: rows + share * random.normal(size=rows.shape) for case, rows in cpu.items()}

    stock, fork = off_by(0.02), off_by(0.03)
    assert logits.faults(fork, stock, cpu) == {}
    fork["a.slots"] = off_by(0.2)["a.slots"]
    fork["b.one"][3, 7] = np.nan
    del fork["c.one"]
    assert list(logits.faults(fork, stock, cpu)) == ["a.slots", "b.one", "c.one"]


def test_only_a_fault_that_stays_with_other_tokens_counts():
    def judge(names, TOKEN_SEED=None):
        if not TOKEN_SEED:
            return {"tie.one": 0.02, "race.one": 0.9, "crash.one": np.inf}
        return {"tie": {"tie.slots": 0.02}, "race": {"race.one": 0.8}}.get(names, {})

    assert list(logits.lasting_faults(judge, "*")) == ["race.one", "crash.one"]


def test_every_model_decodes_on_the_cpu_and_the_seed_chooses_its_tokens(decoded):
    first, second = decoded("*.q8", "cpu"), decoded("llama.q8", "cpu", TOKEN_SEED="8")
    assert logits.differing(first, decoded("*.q8", "cpu", stock=True)) == []
    assert second and all(logits.error(rows, first[case]) > 0.1 for case, rows in second.items())


def test_no_plan_reads_memory_that_was_reused(plan_harness, models):
    def plans(model):
        command = [plan_harness, model, "f16", "1", "4", "1", "2", "7"]
        return subprocess.run(command, capture_output=True, text=True, errors="replace").stdout

    with ThreadPoolExecutor(logits.JOBS) as pool:
        found = dict(zip((model.stem for model in models), pool.map(plans, models), strict=True))
    assert sum("products" in plan for plan in found.values()) > 0.9 * len(models)
    assert {name: stale for name, plan in found.items() if (stale := re.findall(r"stale:\S*", plan))} == {}


def test_every_model_reuses_its_graph_and_prepares_its_steps_to_the_same_logits(compile_harness, models):
    command = [compile_harness("reuse_harness"), "40", *(m for m in models if m.match("*.q8.gguf"))]

    def run(**env):
        lines = subprocess.check_output(command, text=True, env=os.environ | env).splitlines()
        return {name: rest for name, *rest in map(str.split, lines)}

    found, anew = run(), run(LLAMA_GRAPH_REUSE_DISABLE="1")
    # There are three contexts. Each builds a graph, and one more where the first step clears a recurrent state.
    assert [
        name for name, (built, unprepared, _) in found.items() if int(built) > 6 or int(unprepared) > 3
    ] == []
    assert [name for name in anew if anew[name][2] != found[name][2]] == []
    assert found and min(int(built) for built, _, _ in anew.values()) > 100
