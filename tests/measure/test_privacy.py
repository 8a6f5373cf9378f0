"""A key goes only to its own server, and a run stores neither keys nor prompts."""

import json

import pytest

from forkctl.errors import ForkctlError, InputError
from forkctl.measure import privacy
from forkctl.measure.drivers import _keys
from forkctl.measure.execute import lanes, schedule
from forkctl.measure.traffic import files
from tests.measure.chat_server import ChatServer, measured

KEY = "sk-made-up-for-this-test"


@pytest.fixture
def other():
    running = ChatServer()
    yield running
    running.stop()


def stored(folder):
    return "".join(file.read_text() for file in folder.path.rglob("*.*"))


def test_the_key_comes_from_the_environment_and_is_never_stored(server, create, monkeypatch):
    server.key = KEY
    with pytest.raises(ForkctlError, match="belongs in FORKCTL_API_KEY"):
        create()
    monkeypatch.setenv("FORKCTL_API_KEY", KEY)
    folder = create(rounds=2)
    schedule.measure(folder, [lanes.Lane()], rounds=[0])
    server.fault = "quotes-key"
    good, bad = measured(folder)
    assert good.sample and "cannot bill Bearer [key]" in bad.failure
    assert not [file for file in folder.path.rglob("*.*") if KEY in file.read_text()]


def test_a_key_that_was_set_for_another_service_is_not_sent(server, create, monkeypatch):
    server.key = KEY
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with pytest.raises(ForkctlError, match="wrong key: None"):
        create()
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    assert create()


def test_of_two_servers_only_the_one_that_asks_gets_the_key(server, other, create, monkeypatch):
    server.key = KEY
    monkeypatch.setenv("FORKCTL_API_KEY", KEY)
    assert all(m.sample for m in measured(create(build=[other.url, server.url])))
    assert other.keys_seen == {None}


def test_two_servers_that_ask_each_need_their_own_key(server, other, create, monkeypatch):
    server.key, other.key = KEY, "another=="
    monkeypatch.setenv("FORKCTL_API_KEY", KEY)
    with pytest.raises(InputError, match="both want a key"):
        create(build=[other.url, server.url])
    monkeypatch.setenv("FORKCTL_API_KEY", f"{server.url}/v1={KEY} {other.url}=another==")
    create(build=[other.url, server.url])
    assert (server.keys_seen, other.keys_seen) == ({None, f"Bearer {KEY}"}, {None, "Bearer another=="})


def test_servers_behind_one_gateway_each_get_their_own_key(monkeypatch):
    urls = [f"http://127.0.0.1:1/{path}" for path in ("a", "ab", "a/b")]
    monkeypatch.setenv("FORKCTL_API_KEY", f"{urls[0]}/v1/=first {urls[2]}/v1/chat/completions=third")
    assert [_keys.choose(url, urls, lambda _: _keys.Demand(True, False)) for url in urls] == [
        "first",
        "",
        "third",
    ]
    monkeypatch.setenv("FORKCTL_API_KEY", KEY)
    with pytest.raises(InputError, match="both want a key"):
        _keys.choose(urls[0], urls, lambda _: _keys.Demand(True, False))


def test_a_key_that_may_be_for_a_server_that_is_down_goes_to_no_other(server, other, create, monkeypatch):
    server.key = "another"
    other.stop()
    monkeypatch.setenv("FORKCTL_API_KEY", KEY)
    with pytest.raises(ForkctlError, match=f"{other.url} cannot be measured"):
        create(build=[server.url, other.url])
    assert server.keys_seen == {None}


def test_llama_servers_list_gives_one_key_and_only_to_a_llama_server(server, create, monkeypatch):
    server.key = KEY
    monkeypatch.setenv("LLAMA_API_KEY", f"{KEY},second-key")
    with pytest.raises(ForkctlError, match="wrong key: None"):
        create()
    server.software = "llama.cpp"
    create()
    assert server.keys_seen == {None, f"Bearer {KEY}"}


def test_a_model_may_begin_like_the_key(server, create, monkeypatch):
    monkeypatch.setenv("FORKCTL_API_KEY", "small-but-secret")
    server.models = ["small-bird"]
    measured(create(model="small-bird"))
    assert {body["model"] for body in server.requests} == {"small-bird"}


@pytest.mark.parametrize(
    "keys",
    [
        {"build": f"http://me:{KEY}@127.0.0.1:PORT"},
        {"build": f"http://127.0.0.1:PORT/#{KEY}"},
        {"request": {"extra": json.dumps({"headers": {"x-api-key": KEY}})}},
        {"request": {"extra": {"auth": [{"accessToken": KEY}]}}},
        {"env": {"https_proxy": f"me:{KEY}@127.0.0.1:PORT"}},
        {"args": f"--ui-config '{json.dumps({'apiKey': KEY})}'"},
        {"request": {"user": f"{KEY}-of-mine"}},
    ],
    ids=range(7),
)
def test_a_key_anywhere_in_a_matrix_is_refused_without_being_shown(server, create, keys, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", f"{KEY}-of-mine")
    with pytest.raises(InputError, match="stored with") as refusal:
        create(**json.loads(json.dumps(keys).replace("PORT", str(server.server_port))))
    assert KEY not in str(refusal.value)


def test_what_only_sounds_like_a_key_is_taken(server, create):
    schema = {"properties": {"password": {"type": "string"}}, "required": ["password"]}
    server.reads = {"json_schema", "chat_template_kwargs"}
    assert create(request={"json_schema": schema, "chat_template_kwargs": {"eos_token": "</s>"}})


def test_a_run_holds_no_prompt_though_an_error_quotes_it(create, tmp_path):
    (tmp_path / "p.jsonl").write_text('"My diagnosis is rare."\n"My diagnosis is unwelcome news."')
    folder = create(prompts=str(tmp_path / "p.jsonl"))
    assert "p.jsonl:2: the server answered HTTP 400: cannot take" in measured(folder)[0].failure
    assert "diagnosis" not in stored(folder)


def test_a_run_goes_on_from_the_file_as_it_was(server, create, tmp_path):
    (file := tmp_path / "p.jsonl").write_text('"first"\n')
    folder = create(prompts=str(file), rounds=2)
    for content in ('"other"\n', '"first"\n"added"\n'):
        files._loaded.clear()
        file.write_text(content)
        if "other" in content:
            with pytest.raises(InputError, match="have changed or are gone"):
                schedule.measure(folder, [lanes.Lane()])
    assert len(measured(folder)) == 2 and "added" not in json.dumps(server.requests)


def test_a_run_of_the_last_release_goes_on_from_its_copy(server, create):
    folder = create()
    copy = {"chat": [{"messages": [{"role": "user", "content": "As it was."}], "tools": []}]}
    (folder.path / "prompts.json").write_text(json.dumps(copy))
    assert measured(folder)[0].sample and "As it was." in json.dumps(server.requests)


def test_a_log_keeps_only_its_figures():
    timing = "0.01.5 I slot print_timing: id  0 | task 3 | prompt eval time =  5.10 ms /  9 tokens\n"
    quoting = '0.01.4 D srv  log_server_r: request: {"content": "eval time = mine"}\nmine\n'
    assert privacy.harmless_lines(quoting + timing) == timing
