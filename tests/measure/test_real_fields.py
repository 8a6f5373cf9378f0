"""Which fields of a request a real llama-server is found to read, also behind a proxy that hides what it is."""

import pytest

from forkctl.errors import InputError
from forkctl.measure.drivers import _client, endpoint
from forkctl.measure.plan import matrix
from forkctl.measure.plan.experiment import Experiment
from tests.real import serve

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("user_cache")]


def plan(build, model, **request):
    keys = {"build": str(build), "model": str(model), "request": request}
    return Experiment(matrix.load(None, keys, on_gpu=False), None).plan()[0]


@pytest.fixture
def url(cpu_build, tiny_model, tmp_path):
    with serve(cpu_build, tiny_model, tmp_path, "-c", "4096") as (_, process):
        yield f"http://127.0.0.1:{process.wait_for(_client.LISTENING)[1]}"


def test_a_senseless_value_shows_what_it_reads(url, tiny_model):
    (job,) = plan(url, tiny_model).jobs
    read = {"temperature", "top_k", "ignore_eos", "reasoning_format", "sse_ping_interval"}
    ignored = {"repetition_penalty", "min_tokens", "speculative.n_max", "no_such_field"}
    assert {name for name in read | ignored if endpoint._checks_field(job, name)} == read


@pytest.mark.parametrize("hidden", [False, True])
def test_a_running_one_takes_its_own_fields_and_no_others(url, tiny_model, monkeypatch, hidden):
    if hidden:
        monkeypatch.setattr(endpoint, "_VERSIONS", ())
    unchecked = {"chat_template_kwargs": '{"enable_thinking": false}', "reasoning_effort": "low"}
    assert plan(url, tiny_model, temperature=0, sse_ping_interval=5, **unchecked).jobs
    for name, cause in (("min_tokens", "llama-server ignores"), ("no_such_field", "takes nonsense")):
        with pytest.raises(InputError, match=cause):
            plan(url, tiny_model, **{name: 1})


def test_one_that_forkctl_starts_must_have_the_fields_name(cpu_build, tiny_model):
    assert plan(cpu_build.bin_dir, tiny_model, sse_ping_interval=5).jobs
    with pytest.raises(InputError, match="ignores `no_such_field`"):
        plan(cpu_build.bin_dir, tiny_model, no_such_field=1)
