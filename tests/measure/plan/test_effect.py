"""A cell runs what its label says, or the matrix is refused: by a real build's help, and by the source alone."""

import re
import shlex

import gguf
import numpy as np
import pytest

from forkctl.builds.recipe import Overrides
from forkctl.errors import InputError
from forkctl.fork import Fork
from forkctl.measure import drivers, variables
from forkctl.measure.execute import lanes, resuming, schedule
from forkctl.measure.plan import matrix, options, values
from forkctl.measure.plan.experiment import Experiment
from forkctl.measure.target import Target
from forkctl.models import catalog
from forkctl.series.source import read_file, source_tree
from tests.real import ROOT

pytestmark = pytest.mark.slow


def experiment(base=ROOT, overrides=None, **keys):
    fork = Fork.load(ROOT)
    keys = {"build": "cpu", "generate": 8, "prompt": 0, "rounds": 1, "check_output": "no"} | keys
    return Experiment(matrix.load(None, keys, False, fork.variables), fork, base, overrides or Overrides())


@pytest.fixture(params=["built", "unbuilt"])
def plan(request, user_cache, cpu_build):
    overrides = Overrides(cmake={"GGML_OPENMP": "OFF"}) if request.param == "unbuilt" else None
    return lambda **keys: experiment(overrides=overrides, **keys).plan()


@pytest.fixture
def projector(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "mmproj.gguf", "clip")
    writer.add_uint32("clip.vision.embedding_length", 1024)
    writer.add_uint32("clip.vision.attention.head_count", 12)
    writer.add_uint32("clip.vision.attention.head_dim", 72)
    writer.add_tensor("v.blk.0.attn_q.weight", np.zeros((32, 32), np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tmp_path / "mmproj.gguf"


REFUSED = [
    ({"args": "-c 8k"}, "Write 8192"),
    ({"args": "-ub 1e3"}, "Write 1000"),
    ({"args": "-t 1,2"}, "`-t 1,2` is not a whole number"),
    ({"args": "-t 1.5"}, "`-t 1.5` is not a whole number"),
    ({"args": "--temp 0,7"}, "`--temp 0,7` is not a number"),
    ({"args": "-ts 60%,40%"}, "is not a number"),
    ({"flags": {"cram": "2GB"}}, "is not a whole number"),
    ({"env": {"LLAMA_ARG_CTX_SIZE": "2048 tokens"}}, "is not a whole number"),
    ({"env": {"GGML_SCHED_DEBUG": "full"}}, "is not a whole number"),
    ({"env": {"LLAMA_ARG_SWA_FULL": "y"}}, "neither on nor off"),
    ({"args": "-kvu 0"}, "takes no value"),
    ({"args": "-t -kvu"}, "-t needs a value"),
    ({"args": "--ctx-size=4096"}, "flag --ctx-size=4096"),
    ({"args": "--backend-samplin"}, "`--backend-sampling`"),
    ({"args": "-c 4096", "env": {"LLAMA_ARG_CTX_SIZE": [2048, 8192]}}, "overrides `LLAMA_ARG_CTX_SIZE=2048`"),
    ({"args": "-t 2", "env": {"LLAMA_ARG_THREADS": 1}}, "overrides `LLAMA_ARG_THREADS=1`"),
    ({"args": "-kvu", "env": {"LLAMA_ARG_NO_KV_UNIFIED": [None, 1]}}, "`-kvu` overrides"),
    ({"args": ["-t 1 --threads 4", "-t 2 --threads 4"]}, "`--threads 4` overrides `-t 1`"),
    ({"env": {"LLAMA_ARG_MODEL": "other.gguf"}}, "driver sets itself"),
    ({"env": {"LLAMA_ARG_PORT": 8080}}, "driver sets itself"),
    ({"flags": {"ub": [2048, 4096]}}, "Add `-b 4096`"),
    ({"flags": {"ngl": [0, 99]}}, "does nothing in a CPU build"),
    ({"flags": {"seed": [1, 2]}}, "Use the key `seed`"),
    ({"flags": {"temp": [0.1, 0.9]}, "request": {"temperature": 0}}, "`temperature` overrides it"),
    ({"env": {"LLAMA_ARG_TOP_K": [1, 9]}, "request": {"top_k": 5}}, "`top_k` overrides it"),
    ({"args": ["", "--no-cache-prompt"]}, "with the field cache_prompt"),
    ({"args": "--no-cache-prompt", "turns": 2}, "each later turn asks for the prompt cache"),
    ({"request": {"penalize_newlines": False}}, "llama-server ignores `penalize_newlines`"),
    ({"request": {"speculative.type": "ngram-mod"}}, "--spec-* flags"),
    ({"args": ["", "--ignore-eos"]}, "with the field ignore_eos"),
    ({"request": {"speculative.n_max": [4, 8]}}, "Use the flag spec-draft-n-max"),
    ({"args": "--lora-scaled nowhere.gguf:0.5"}, "no file nowhere.gguf."),
    ({"args": "-md nowhere.gguf"}, "-md: The model"),
    ({"args": "--mmproj synth:tiny"}, "is no projector"),
    ({"args": "--mmproj hf:me/it"}, "not its projector"),
    ({"driver": "bench", "args": "-t 1-4"}, "several tests"),
    ({"driver": "bench", "args": "-nkvo on"}, "Write 0 or 1"),
    ({"driver": "bench", "args": "-fitc 4096 -ncmoe 2"}, "discards -ncmoe"),
    ({"driver": "bench", "args": "-ot exps=CPU -fitt 512"}, "discards -ot"),
]


def test_what_would_not_take_effect_is_refused(plan):
    for keys, message in REFUSED:
        with pytest.raises(InputError) as caught:
            plan(**keys)
        assert message in f"{caught.value.message} {caught.value.fix}", keys


def test_what_takes_effect_is_not(plan):
    args = "--temp .7 --rope-freq-base 1e6 --keep -1 -ngl all -ts 3,1 -fa on"
    args += " -l 5-1.5 -l 6+1 --no-warmup -b 4096 -ub 4096"
    assert len(plan(args=args, request={"sse_ping_interval": 5})[0].jobs) == 1
    _, notes = plan(args=["", "-t 2"], env={"LLAMA_ARG_THREADS": 1})
    assert "`-t 2` overrides `LLAMA_ARG_THREADS=1`." in notes
    _, notes = plan(args="--top-p 0.5", request={"top_p": [None, 0.9]})
    assert any("`top_p` overrides it" in note for note in notes)


def test_the_advice_to_enlarge_the_context_spares_a_placement(plan):
    with pytest.raises(InputError) as caught:
        plan(driver="bench", env={"LLAMA_KV_PAD_MIN": [256, 4096]}, args="-ot exps=CPU")
    assert "-fitc" not in caught.value.fix and "Raise `generate`" in caught.value.fix


def test_the_recommended_command_has_the_flags_that_were_measured(plan):
    crowded, _ = plan(concurrency=6)
    assert " -np 6 -kvu" in crowded.cells[0].usage
    assert plan(driver="bench", args="-t 1 -fitc 512")[0].cells[0].usage.endswith(" -t 1 -fitc 512")


def test_fitting_is_left_to_choose_the_layers(user_cache, cpu_build):
    found, _ = experiment(args=["", "--fit on"]).plan()
    found.targets["cpu"].backend = "cuda"
    assert ["-ngl" in drivers.of(job).command(job) for job in found.jobs] == [True, False]


def test_the_source_tells_what_the_help_does(user_cache, cpu_build):
    source = source_tree(Fork.load(ROOT), ())
    for program, path in options._PARSERS.items():
        read = options.from_help("\n".join(options.help_in(read_file(source, path).decode())))
        listed = options.table(Target(cpu_build), program)
        assert len(listed) > 50
        differing = {
            name
            for name, option in listed.items()
            if name not in read
            or (bool(option.value), option.variable) != (bool(read[name].value), read[name].variable)
        }
        assert not differing


def test_numbers_and_lists_are_those_of_the_parser(user_cache):
    code = read_file(source_tree(Fork.load(ROOT), ()), "common/arg.cpp").decode()
    wrong, checked = [], 0
    for definition in code.split("add_opt(common_arg(")[1:]:
        for option in list(
            options.from_help("\n".join(options.help_in(f"add_opt(common_arg({definition}"))).values()
        )[:1]:
            if values.is_number(option):
                checked += 1
                wrong += (
                    [option.flag]
                    if values.is_whole(option) == bool(re.search("std::sto[fd]", definition))
                    else []
                )
            listed = re.search("parse_csv_row|string_split|parse_device_list", definition)
            if listed and "_ARG_" in (option.variable or "") and not variables.holds_commas(option.variable):
                wrong.append(option.variable)
    assert checked > 100 and not wrong


def test_variables_of_options_reach_the_server(forkctl, user_cache, cpu_build, tmp_path):
    env = [
        "--env",
        "LLAMA_ARG_THREADS=1,2",
        "--env",
        "LLAMA_ARG_CTX_SIZE=2k",
        "--env",
        "LLAMA_ARG_SWA_FULL=yes",
    ]
    words = ["--build", "cpu", "--generate", 4, "--prompt", 0, "--rounds", 1, "--no-check-output"]
    forkctl("run", *words, *env, "-o", tmp_path / "run", cwd=ROOT)
    logs = [(tmp_path / f"run/logs/0000-{cell}.log").read_text() for cell in ("c1", "c2")]
    assert [re.search(r"n_threads = (\d+)", log)[1] for log in logs] == ["1", "2"]
    assert all(re.search(r"n_ctx += 2048\n", log) for log in logs)


def test_a_draft_is_made_used_and_held_to(user_cache, cpu_build, tiny_model, tmp_path):
    (tmp_path / "draft.gguf").write_bytes(tiny_model.read_bytes())
    args = [f"-t 1 --spec-draft-p-min 0 -md {name}" for name in ("synth:tiny", "draft.gguf")]
    folder = experiment(tmp_path, args=args, generate=16).create(tmp_path / "run", [])
    assert f"-md {shlex.quote(str(tiny_model))} --spec-type draft-simple" in folder.manifest.cells[0].usage
    schedule.measure(folder, [lanes.Lane()])
    assert ["acceptance" in m.sample.metrics for m in folder.read().measurements] == [True, True]
    with (tmp_path / "draft.gguf").open("ab") as file:
        file.write(b"\0")
    with pytest.raises(InputError, match=r"the file draft\.gguf has changed"):
        resuming.reopen(folder.path)


def test_a_draft_from_the_hub_is_taken_from_the_cache(plan):
    job = plan(args="-hfd me/it:Q4_0")[0].jobs[0]
    assert job.settings.args[:2] == ("-md", str(catalog.locate("hf:me/it:Q4_0").path))


def test_a_lean_build_keeps_the_kernels_of_drafts_projectors_and_caches(
    user_cache, cpu_build, projector, monkeypatch
):
    asked = []
    monkeypatch.setattr(
        "forkctl.builds.builder.plan", lambda _f, _n, overrides, _b: asked.append(overrides) or cpu_build
    )
    args = f"-md synth:gemma3-4b:2 -ctkd q4_0 --mmproj {projector}"
    experiment(lean="yes", args=args, env={"LLAMA_ARG_CACHE_TYPE_V": "q5_0"}).plan()
    assert asked[0].lean.head_sizes == (72, 128, 256)
    assert {"Q4_K", "Q8_0"} < set(asked[0].lean.types) and {"Q4_0", "Q5_0"} < set(asked[0].lean.kv_types)
