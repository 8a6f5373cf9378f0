"""`serve` and `exec -hf` on real llama.cpp, with the client that people use."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys

import httpx
import openai
import pytest

from forkctl.studies.serve import workflow
from tests.models.test_hub import cached, server  # noqa: F401

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def started(folder, *words, env=None):
    """Yields the process and its address."""
    log = folder / "log"
    command = [sys.executable, "-m", "forkctl", *map(str, words), "--port", "0", "-t", "1", "-c", "2048"]
    with (
        log.open("w") as file,
        subprocess.Popen(command, cwd=folder, stderr=file, env=os.environ | (env or {})) as process,
    ):
        try:
            while not (found := re.search(r"listening on (http://\S+)\n", log.read_text())):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    pytest.fail(f"{process.wait(0.1)}: {log.read_text()}")
            yield process, found[1]
        finally:
            process.kill()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_server_takes_forkctls_place(cpu_build, small_gguf, tmp_path, number):
    flags = ("--api-key", "sesame")
    with started(tmp_path, "serve", small_gguf, "--build", cpu_build.bin_dir, "--", *flags) as (process, url):
        assert os.path.samefile(f"/proc/{process.pid}/exe", cpu_build.program("llama-server"))  # noqa: PTH121
        assert url.startswith("http://127.0.0.1:")
        # llama-server loses a signal that comes before its loop has begun, and this is answered by that loop.
        assert httpx.get(f"{url}/slots", headers={"X-Api-Key": "sesame"}, trust_env=False).status_code == 200
        assert httpx.get(f"{url}/props", trust_env=False).status_code == 401
        process.send_signal(number)
        assert process.wait(30) == 0
    said = (tmp_path / "log").read_text()
    assert f"llama-server -m {small_gguf}" in said and "sesame" not in said


def test_the_default_port_is_upstreams(cpu_build):
    said = subprocess.check_output([cpu_build.program("llama-server"), "--help"], text=True)
    assert f"port to listen (default: {workflow.PORT})" in said


def test_exec_fetches_what_hf_names(cpu_build, small_gguf, server, tmp_path):  # noqa: F811
    server.files = {"it-Q8_0.gguf": small_gguf.read_bytes()}
    words = ("exec", cpu_build.bin_dir, "--", "llama-server", "-hf", "me/it:Q8_0")
    with started(tmp_path, *words, env=server.env) as (_, url):
        assert httpx.get(f"{url}/v1/models", trust_env=False).json()["data"][0]["id"] == "me/it:Q8_0"


def test_the_openai_client(cpu_build, real_model, tmp_path):
    city = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
    city["additionalProperties"] = False
    question = [{"role": "user", "content": "What is the capital of France?"}]
    template = tmp_path / "tools.jinja"
    template.write_text(TOOLS_TEMPLATE)
    words = ("serve", real_model, "--build", cpu_build.bin_dir, "--", "--chat-template-file", template)
    with started(tmp_path, *words) as (_, url):
        client = openai.OpenAI(
            base_url=f"{url}/v1", api_key="none", http_client=openai.DefaultHttpxClient(trust_env=False)
        )

        def ask(messages=question, **more):
            return client.chat.completions.create(
                model="any", messages=messages, temperature=0, max_tokens=48, **more
            )

        pieces = [chunk.choices[0].delta.content or "" for chunk in ask(stream=True) if chunk.choices]
        assert "Paris" in "".join(pieces) and len(pieces) > 3

        turns = [
            *question,
            {"role": "assistant", "content": "".join(pieces)},
            {"role": "user", "content": "Why?"},
        ]
        usage = ask(turns).usage
        assert usage.prompt_tokens / 2 < usage.prompt_tokens_details.cached_tokens < usage.prompt_tokens

        shaped = ask(response_format={"type": "json_schema", "json_schema": {"name": "city", "schema": city}})
        assert json.loads(shaped.choices[0].message.content) in ({"city": "Paris"}, {"city": "Rome"})

        tools = [{"type": "function", "function": {"name": "weather", "parameters": city}}]
        made = {
            "id": "1",
            "type": "function",
            "function": {"name": "weather", "arguments": '{"city": "Rome"}'},
        }
        turns = [
            {"role": "user", "content": "What is the weather in Rome?"},
            {"role": "assistant", "tool_calls": [made]},
            {"role": "tool", "tool_call_id": "1", "content": "Sunny."},
            {"role": "user", "content": "What is the weather in Paris?"},
        ]
        answer = ask(turns, tools=tools, tool_choice="required", parallel_tool_calls=False).choices[0].message
        assert answer.tool_calls, answer
        call = answer.tool_calls[0]
        assert call.function.name == "weather" and json.loads(call.function.arguments)["city"] in (
            "Paris",
            "Rome",
        )


# The small model's own template knows no tools.
TOOLS_TEMPLATE = """\
{% if tools %}<|im_start|>system
Answer only with <tool_call>. Tools: {{ tools | tojson }}<|im_end|>
{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content or '' }}{% for c in m.tool_calls or [] %}<tool_call>
{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def test_serve_uses_what_tune_confirmed_until_the_user_says_otherwise(
    forkctl, cpu_build, small_gguf, tmp_path
):
    both = (small_gguf, "--build", cpu_build.bin_dir)
    search = ("--args=-t 1 -ub 64", "--only", "slots", "--generate", 8, "--prompt", 0, "--budget", "2s")
    forkctl("tune", *both, *search, "--no-check-output", cwd=tmp_path)

    def command(*more, env=None):
        return forkctl("serve", *both, "--dry-run", *more, cwd=tmp_path, env=env).stdout

    assert " -t 1 -ub 64" in command() and " -c " not in command()
    assert "-ub" not in command("--untuned")
    overruled = command("--", "--ubatch-size", "32", env={"LLAMA_ARG_THREADS": "2"})
    assert "-ub 64" not in overruled and "-t 1" not in overruled
