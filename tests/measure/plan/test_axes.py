"""The `request`, `flags`, `rate` and `prompts` axes, and `compare_models`."""

import shutil

import pytest

from forkctl.errors import InputError
from forkctl.measure import drivers
from forkctl.measure.plan import matrix
from forkctl.measure.plan.experiment import Experiment

HELP = """\
-m,    --model FNAME       model path
-ub,   --ubatch-size N     physical batch
-fa,   --flash-attn [on|off|auto]    attention
-kvo,  --kv-offload, -nkvo, --no-kv-offload    where the cache is
"""


@pytest.fixture
def plan(tmp_path, small_gguf):
    program = tmp_path / "bin" / "llama-server"
    program.parent.mkdir()
    program.write_text(f"#!/bin/sh\ncat <<'END'\n{HELP}END\n")
    program.chmod(0o755)

    def plan_(text):
        model = "" if "model:" in text else f"model: {small_gguf}\n"
        (tmp_path / "m.yaml").write_text(f"build: bin\n{model}{text}")
        return Experiment(matrix.load(tmp_path / "m.yaml", {}, on_gpu=False), None, tmp_path).plan()[0]

    return plan_


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("ub: [null, 1k]", [(), ("-ub", "1024")]),
        ("--ubatch_size: 256, 512", [("--ubatch-size", "256"), ("--ubatch-size", "512")]),
        ("fa: [off, yes]", [("-fa", "off"), ("-fa", "on")]),
        ("kv-offload: [on, off]", [("--kv-offload",), ("--no-kv-offload",)]),
    ],
)
def test_a_flag_is_spelt_as_its_program_spells_it(plan, typed, words):
    assert [cell.settings.args for cell in plan(f"flags:\n  {typed}\n").cells] == words


def test_fields_of_a_request_get_their_json_types(plan):
    cells = plan("request:\n  top-k: [null, 40]\n  min_p: 0.05\n  stop: ['1', '2']\n  ignore_eos: no\n").cells
    common = {"min_p": 0.05, "stop": ["1", "2"], "ignore_eos": False}
    assert [cell.settings.request for cell in cells] == [{"top_k": None} | common, {"top_k": 40} | common]


def test_workloads_are_kept_apart_and_models_are_compared_only_on_request(plan, small_gguf, tmp_path):
    two = f"model: [{small_gguf}, {shutil.copy(small_gguf, tmp_path / 'other.gguf')}]\n"
    assert [cell.baseline for cell in plan(two + "rate: [null, 4]\n").cells] == 4 * [None]
    compared = plan(two + "rate: [null, 4]\ncompare_models: yes\n").cells
    assert [(cell.settings.rate, cell.baseline) for cell in compared] == [
        (None, None),
        (None, "c1"),
        (4, None),
        (4, "c3"),
    ]


def test_the_recommended_command_has_the_request(plan):
    (job,) = plan("request:\n  top_k: 0\n").jobs
    assert drivers.of(job).usage(job).endswith('# and in each request: {"top_k": 0}')


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("flags:\n  ub: 256\nargs: --ubatch-size 512\n", "would override"),
        ("flags:\n  kv-offload: 7\n", "takes no value"),
        ("flags:\n  ubb: 256\n", "has no flag"),
        ("request:\n  temp: 0\n", "ignores `temp`"),
        ("request:\n  topk: 0\n", "ignores `topk`"),
        ("request:\n  max_tokens: 9\n", "set by `generate`"),
        ("request:\n  api_key: x\n", "looks like a secret"),
        ("rate: 0\n", "requests a second"),
        ("prompts: chta\n", "Cannot read the prompts"),
        ("prompts: long.txt\n", "longest prompt .long.txt. needs over"),
    ],
)
def test_what_would_not_be_measured_as_it_says_is_refused(plan, tmp_path, text, message):
    (tmp_path / "long.txt").write_text(300_000 * "word ")
    with pytest.raises(InputError, match=message):
        plan(text)
