import shlex

import pytest
import yaml

from forkctl.errors import InputError
from forkctl.measure.plan import matrix
from forkctl.measure.plan.experiment import Experiment
from forkctl.runs.record import BuildFacts
from forkctl.studies.tune import need
from forkctl.studies.tune.configs import Server, llama_swap, preset
from forkctl.studies.tune.plan import Request
from forkctl.studies.tune.record import Pick
from tests.stats.runs import cell, manifest


@pytest.mark.parametrize(
    ("typed", "metric", "bound"),
    [
        ("peak_vram=12GiB", "peak_vram", 12288),
        ("VRAM <= 11.5 GB", "peak_vram", 11776),
        ("ram=8000", "peak_ram", 8000),
        ("ttft<0.2s", "ttft", 200),
        ("generation>=30", "generation", 30),
        ("acceptance=60%", "acceptance", 0.6),
    ],
)
def test_a_limit_as_people_type_it(typed, metric, bound):
    (limit,) = need.read("request", [typed], False).limits
    assert (limit.metric, limit.bound) == (metric, pytest.approx(bound))


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("peak_vram=12", "MiB or in GiB"),
        ("peak_vram=11,5G", "not a limit"),
        ("ttft=0", "not a limit"),
        ("ttft=5GB", "no unit"),
        ("ttft>200", "worse"),
        ("tfft=200", "no metric"),
        ("acceptance=60", "is no acceptance"),
    ],
)
def test_a_doubtful_limit_is_refused(typed, said):
    with pytest.raises(InputError, match=said):
        need.read("request", [typed], False)


def served(args):
    usage = f"PAD='a b' forkctl exec cuda -- llama-server -m '/my models/q 4.gguf' {args}  # and in each request: {{}}"
    return Server.of(Pick(point=(), usage=usage), manifest([cell("a")]))


def test_a_llama_swap_entry_has_the_command_and_its_variables():
    entry = yaml.safe_load(llama_swap(served("-np 1 -bs")))["models"]["q-4"]
    command = ["/bin/llama-server", "-m", "/my models/q 4.gguf", "-np", "1", "-bs", "--port", "${PORT}"]
    assert (shlex.split(entry["cmd"]), entry["env"]) == (command, ["PAD=a b"])


def test_a_preset_has_each_flag_or_is_refused():
    comment, *lines = preset(served("-ngl -1 -bs --fit off")).splitlines()
    assert lines == ["[q-4]", "model = /my models/q 4.gguf", "ngl = -1", "bs = true", "fit = off"]
    assert comment.startswith(";") and "PAD=a b" in comment
    with pytest.raises(InputError, match="cannot hold"):
        preset(served("--samplers 'top_k;min_p'"))


def test_an_entry_and_a_preset_have_the_gpu_and_the_fields_that_were_measured():
    usage = "CUDA_VISIBLE_DEVICES=1 forkctl exec cuda -- llama-server -m a.gguf"

    def server(**request):
        return Server.of(Pick(point=(), usage=usage), manifest([cell("a", request=request)]))

    entry = yaml.safe_load(llama_swap(server(temperature=0, top_k=None)))["models"]["a"]
    assert entry["env"] == ["CUDA_VISIBLE_DEVICES=1", "CUDA_DEVICE_ORDER=PCI_BUS_ID"]
    assert entry["filters"] == {"setParams": {"temperature": 0}}
    assert preset(server(temperature=0, top_k=5)).endswith("temp = 0\ntop-k = 5\n")
    with pytest.raises(InputError, match="cannot set the field `n_probs`"):
        preset(server(n_probs=3))


def test_an_entry_finds_the_libraries_of_its_build(faulty_build, tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/libllama.so").touch()
    facts = BuildFacts(label="ik", fingerprint="", bin_dir=str(faulty_build), backend="cpu")
    pick = Pick(point=(), usage="forkctl exec ik -- llama-server -m a.gguf")
    assert (
        str(tmp_path / "src")
        in Server.of(pick, manifest([cell("a")], builds={"ik": facts})).env["LD_LIBRARY_PATH"]
    )


@pytest.mark.parametrize(
    ("limits", "args", "served"),
    [(["ram=1GiB"], "", ("--cache-ram", "0")), (["ram=1GiB"], "-cram 64", ("-cram", "64")), ([], "", ())],
)
def test_the_prompt_cache_cannot_outgrow_a_limit_on_ram(faulty_build, small_gguf, limits, args, served):
    keys = {"build": str(faulty_build), "model": str(small_gguf), "prompts": "chat", "args": args}
    experiment = Experiment(matrix.load(None, keys, on_gpu=False), None)
    assert Request(experiment, need.read("request", limits, False)).plan().base.args == served
