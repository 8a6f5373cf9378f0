import json

import pytest

from forkctl.errors import InputError
from forkctl.measure.order import Order
from forkctl.runs.folder import load_run
from forkctl.studies import pages, run
from forkctl.studies.capacity import search, tuning
from forkctl.studies.tune import need
from forkctl.studies.tune.lab import MachineLab
from forkctl.studies.tune.workflow import Question
from scripts import simulate_capacity as simulation
from tests.measure.chat_server import ChatServer

KEYS = {"generate": [5], "prompt": [0], "rounds": 2}


@pytest.mark.parametrize(
    ("queue", "truth"),
    # One slot, where Erlang's formula has 5% wait for over 2 s; and users who each wait for all of the others.
    [(simulation.Queue("rate", 1, 0, 2), 0.49), (simulation.Queue("concurrency", 1, 0, 22.5), 23)],
)
def test_nine_searches_in_ten_are_within_a_tenth_of_the_truth(queue, truth):
    loads = [simulation.searched(queue, seed)[0] for seed in range(30)]
    assert sum(abs(load / truth - 1) <= 0.1 for load in loads) >= 27


def test_a_loose_limit_does_not_pass_a_rate_that_the_server_cannot_keep_up():
    assert 0.9 <= simulation.searched(simulation.Queue("rate", 1, 0, 1000), 0)[0] <= 1.05


def reported(path, format="json"):
    text = pages.report(path, format, (), (), False)
    return json.loads(text) if format == "json" else text


def test_each_server_gets_its_number_of_users_and_a_resumed_search_measures_nothing_twice(server, tmp_path):
    wide = ChatServer()
    for each, slots in ((server, 1), (wide, 3)):
        each.slots, each.pause = slots, 0.004
    keys = KEYS | {"build": [server.url, wide.url], "concurrency": ["auto"], "generate": [30]}
    answer = run.run(
        Order(keys=keys | {"limits": ["ttft_p95=5ms"], "requests": 20}, output=tmp_path / "r"), []
    )
    report, sent = reported(tmp_path / "r"), len(wide.requests)
    run.run(Order(run=tmp_path / "r"), [])
    wide.stop()
    assert [(row["cell"], row["concurrency"]) for row in report["capacity"]] == [("c1", 1), ("c2", 3)]
    assert not answer.problems and len(wide.requests) == sent
    assert "holds 3 users, 3.00 times the load of" in " ".join(answer.text.split())
    assert report["recommendations"][0]["cell"] == "c2-at-3"
    assert "holds 3 users" in pages.report(tmp_path / "r", "md", ["c2"], (), False)
    assert "dots are streams at once" in reported(tmp_path / "r", "html")


def test_a_limit_that_one_user_breaks_gives_no_capacity(server, tmp_path):
    keys = KEYS | {"build": [server.url], "rate": ["auto"], "limits": {"request": "1ms"}}
    answer = run.run(Order(keys=keys, output=tmp_path / "r"), [])
    assert reported(tmp_path / "r")["capacity"][0]["rate"] is None
    assert "even alone" in answer.text and "at any load" in answer.problems[0]


def test_a_list_of_loads_is_one_table_and_a_broken_limit_is_not_recommended(server, tmp_path):
    server.slots, server.pause = 1, 0.04
    keys = KEYS | {"build": [server.url], "concurrency": [1, 4], "limits": ["request=0.3s"], "rounds": 1}
    run.run(Order(keys=keys | {"requests": 12}, output=tmp_path / "r"), [])
    table = reported(tmp_path / "r", "md").partition("By load")[2].partition("\n#")[0]
    assert table.index("1 user") < table.index("kept") < table.index("4 users") < table.index("broken")
    report = reported(tmp_path / "r")
    assert [each["cell"] for each in report["recommendations"]] == ["c1", None]
    one, four = (
        cell["metrics"]["goodput"]["value"] * (m.sample.window.ended - m.sample.window.began)
        for cell, m in zip(report["cells"], load_run(tmp_path / "r").measurements, strict=True)
    )
    assert one == pytest.approx(12) and 1 <= round(four) < 6, "the requests that kept the limit"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rate": ["auto"]}, "needs limits"),
        ({"rate": ["auto"], "limits": ["generation=5"]}, "none on a total"),
        ({"concurrency": ["auto", 2], "limits": ["ttft=1s"]}, "stands alone"),
        ({"rate": ["auto"], "limits": ["ttft=1s"], "driver": ["bench"]}, "needs a server"),
        ({"limits": ["tfft=1s"]}, "Did you mean `ttft`"),
    ],
)
def test_a_search_that_cannot_end_is_refused(server, keys, message):
    with pytest.raises(InputError, match=message):
        run.dry_run(Order(keys=keys | {"build": [server.url]}))


def test_other_studies_refuse_a_load_of_auto(server):
    with pytest.raises(InputError, match="Only `run` and `tune`"):
        Order(keys={"build": [server.url], "rate": ["auto"], "limits": ["ttft=1s"]}).experiment()


@pytest.mark.slow
def test_tune_finds_the_setting_that_holds_more_and_goes_on_in_its_folder(
    faulty_build, small_gguf, tmp_path, monkeypatch
):
    monkeypatch.setattr(search, "MOST_USERS", 2)
    # The budget pays for as many trials on a busy machine as on an idle one.
    monkeypatch.setattr(MachineLab, "clock", lambda _: len(list(tmp_path.glob("r/tuning/search/logs/*"))) / 2)
    keys = {"build": [str(faulty_build)], "model": [str(small_gguf)], "generate": [8], "prompt": [0]}
    keys |= {"concurrency": ["auto"], "env": {"MS": ["1", "0.25"], "PAUSE": ["0.003"]}, "budget": "12s"}
    order = Order(keys=keys | {"check_output": False}, output=tmp_path / "r")
    limits = ["stream_speed=2000"]
    question = Question(need.read("request", limits, allow_loss=True), None, ["MS"], [])
    first, again = (json.loads(tuning.tune(order, question, limits, "json", False).text) for _ in range(2))
    assert [row["concurrency"] for row in first["capacity"]] == [None, 2] and first["cells"] == again["cells"]
    assert "MS=0.25" in first["recommendations"][0]["usage"]
