import importlib
import os
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from forkctl.cli.main import cli
from forkctl.runs.folder import load_run
from tests.real import ROOT

COMMANDS = cli.list_commands(click.Context(cli))


def test_every_command_has_help_with_an_example():
    for name in COMMANDS:
        assert f"forkctl {name}" in cli.get_command(click.Context(cli), name).help.partition("Example")[2], (
            name
        )


def test_help_imports_nothing_heavy():
    script = "import sys; from forkctl.cli.main import cli; cli(['--help'], standalone_mode=False); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()[-1].split()
    assert "click" in loaded and not {"numpy", "pydantic", "git", "rich", "httpx", "yaml"}.intersection(
        loaded
    )


@pytest.mark.parametrize(
    ("typed", "offered"), [("bu", "build"), ("build cuda:", "cuda:stock"), ("run noi", "noise")]
)
def test_shell_completion(forkctl, typed, offered):
    env = {
        "_FORKCTL_COMPLETE": "bash_complete",
        "COMP_WORDS": f"forkctl {typed}",
        "COMP_CWORD": str(len(typed.split())),
    }
    assert forkctl(cwd=ROOT, env=env).stdout.split() == [f"plain,{offered}"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        ["status"],
        ["build"],
        ["run"],
        ["run", "no.yaml"],
        ["run", "--resume", "."],
        ["verify", "no.tar.gz"],
        ["model", "x"],
    ],
    ids=" ".join,
)
def test_a_mistake_gets_a_message_and_a_fix(forkctl, tmp_path, words):
    message = forkctl(*words, cwd=tmp_path, status=2).stderr
    assert message.startswith("error: ") and "\nfix: " in message


@pytest.mark.slow
def test_doctor_names_what_is_missing_with_its_fix(forkctl, tmp_path):
    assert "missing" not in forkctl("doctor", cwd=tmp_path).stdout
    report = forkctl("doctor", cwd=tmp_path, env={"CXX": "no-such-compiler"}, status=1).stdout
    assert "no-such-compiler" in report and "apt-get install g++" in report


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_installed_from_a_wheel_init_then_run_does_the_main_job(user_cache, cpu_build, tmp_path):
    site, fork = tmp_path / "site", tmp_path / "my fork"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, ROOT], check=True
    )

    def installed(*words):
        env = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output([sys.executable, *map(str, words)], cwd=tmp_path, env=env, text=True)

    assert installed("-c", "import forkctl; print(forkctl.__file__)").startswith(str(site))
    installed("-m", "forkctl", "init", fork)
    table = installed("-m", "forkctl", "-C", fork, "run", "cpu", "--rounds", 1, "--no-check-output")
    (run,) = (fork / "results").iterdir()
    assert [bool(m.sample) for m in load_run(run).measurements] == 6 * [True] and "Recommendation" in table
    status = installed("-m", "forkctl", "-C", fork, "status")
    assert "kv-pad-min.patch" in status and "6 of 6 measurements" in status and "Builds (1)" in status
    assert (site / "forkctl/builds/lean/templates/lean.cmake").exists()


@pytest.mark.parametrize("name", ["build", "exec", "package", "wheel"])
def test_for_takes_several_models(name):
    command = importlib.import_module(f"forkctl.cli.commands.{name}").command
    program = ["--", "llama-server", "--for", "a", "b.gguf"] * (name == "exec")
    context = command.make_context(name, ["--for", "synth:small", "a b.gguf", "hf:o/r", "cuda", *program])
    assert context.params["models"] == ("synth:small", "a b.gguf", "hf:o/r")
    assert context.params.get("name", context.params.get("names")) in ("cuda", ("cuda",))
    assert context.params.get("args", ()) == tuple(program[2:])


@pytest.mark.parametrize(
    "words",
    [
        "run --resume RUN",
        "attribute --resume RUN",
        "attribute RUN",
        "review --resume RUN",
        "tune --resume RUN",
        "quality RUN",
        "profile RUN",
    ],
)
@pytest.mark.parametrize("setting", ["--depth=8", "--dry-run", "--output=other"])
def test_a_run_that_goes_on_keeps_its_settings(words, setting):
    run = ROOT / "tests/released/format1/run"
    result = CliRunner().invoke(
        cli, [str(run) if word == "RUN" else word for word in (*words.split(), setting)]
    )
    assert result.exit_code == 2 and f"Leave out {setting.partition('=')[0]}," in result.stderr
