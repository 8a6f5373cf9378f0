"""Carries out the tutorial, the how-to pages and the contributor's guide on real llama.cpp, with less to measure."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from forkctl.runs.folder import load_run
from tests.docs.pages import blocks, shell_lines
from tests.real import REAL_WEIGHTS, ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900), pytest.mark.usefixtures("user_cache")]

TESTED_ELSEWHERE = {
    r"venv|pip install": "tests/cli/test_commands.py",
    r"^make ": ".ci/run",
    r"pull/12345|forkctl (bisect|check|rebase)": "tests/series and tests/studies/variants, on local repositories",
    r"forkctl attribute": "tests/studies/variants/test_attribute.py",
    r"forkctl compare": "tests/studies/compare/test_llama_bench.py",
    r"forkctl profile": "tests/studies/profile, as far as that needs no GPU",
    r"forkctl doctor \S": "tests/studies/serve/test_doctor.py",
    r"forkctl tune": "tests/studies/tune",
    r"forkctl (package|verify)": "tests/release/test_real_releases.py, with the cpu profile",
}
"""These need GitHub, a GPU or minutes of their own. Here their words are only parsed, by test_pages.py."""

QUICK = "--rounds 2 --requests 1 --seed 1 --args='-t 1' --no-check-output"


class Reader:
    """Types a page's commands into a shell. The fork's finished builds are reused, so nothing compiles."""

    def __init__(self, folder, builds, package=ROOT):
        self.folder, self._builds, self._package = folder, builds, package

    def type(self, line, status=0):
        if not line.strip() or any(re.search(pattern, line) for pattern in TESTED_ELSEWHERE):
            return ""
        script = f'forkctl() {{ "$PYTHON" -P -m forkctl "$@"; }}\n{line}\nstatus=$?; echo; pwd; exit $status'
        env = {"PYTHON": sys.executable, "PYTHONPATH": str(self._package)}
        env |= {f"GIT_{who}_{what}": "a" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}
        done = subprocess.run(
            ["bash", "-c", script], cwd=self.folder, env=os.environ | env, capture_output=True, text=True
        )
        assert done.returncode == status and "Traceback" not in done.stderr, f"{line}\n{done.stderr}"
        output, _, folder = done.stdout.rstrip("\n").rpartition("\n")
        self.folder /= folder
        if (self.folder / "fork.yaml").exists() and not (self.folder / "builds/out").exists():
            for build in self._builds:
                built = build.bin_dir.parent
                shutil.copytree(built, self.folder / "builds/out" / built.name, symlinks=True)
        return output

    def edit(self, diff):
        """A block of `diff` names its file, and has one change with no line numbers."""
        header, *lines = diff.splitlines(keepends=True)
        name = header.removeprefix("--- ").strip()
        file = (self._package if name.startswith("forkctl/") else self.folder) / name
        old, new = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
        assert file.read_text().count(old) == 1, diff
        file.write_text(file.read_text().replace(old, new))


def commands(page):
    return [line for block in blocks(ROOT / page) for line in shell_lines(*block)]


def table_heads(output):
    return set(re.findall(r"^(\w.*?)  +(?:n|perplexity)  ", output, re.MULTILINE))


def test_the_tutorial(cpu_build, stock_build, real_model, tmp_path):
    reader, page = Reader(tmp_path, [cpu_build, stock_build]), ROOT / "docs/tutorial.md"
    cheaper = {
        "forkctl run": f" --generate 4 {QUICK}",
        "forkctl serve": " --dry-run",
        "forkctl quality": " --context 32 --chunks 1",
    }
    printed = ""
    for language, code in blocks(page):
        if language == "yaml":
            (reader.folder / "matrices/first.yaml").write_text(code)
        for line in shell_lines(language, code):
            line = line.replace("HuggingFaceTB/SmolLM2-135M-Instruct", REAL_WEIGHTS)
            more = next((words for start, words in cheaper.items() if line.startswith(start)), "")
            printed += reader.type(line + more, status=int(line.startswith("forkctl quality")))
    shown = "".join(code for language, code in blocks(page) if language == "text")
    assert table_heads(shown) and table_heads(shown) <= table_heads(printed)
    verdict = r"^(.*?)(?: +[-\d.e%]+){4} +(identical|equivalent|worse)$"
    assert set(re.findall(verdict, shown, re.MULTILINE)) == set(re.findall(verdict, printed, re.MULTILINE))
    assert "image/svg+xml" in (reader.folder / "first.html").read_text()


def cheap(line, model):
    """On the CPU, with a tiny model, and once."""
    for pattern, instead in {
        r"my\.gguf|synth:[\w-]+": str(model),
        r"\bcuda\b": "cpu",
        r" --lean| --rounds auto": "",
        r"(forkctl serve \S+)": r"\1 --dry-run",
        r"llama-server .*": "llama-server --version",
        r"(forkctl run .*)": rf"\1 --generate 8 {QUICK}",
        r"(forkctl quality .*)": r"\1 --context 32 --chunks 1 | grep -E 'equivalent|worse'",
        # Noise must not fail a gate, and a busy machine easily doubles so short a wait.
        r"slower \d+": "slower 99.9",
        r"ttft=\d+": "ttft=999999",
    }.items():
        line = re.sub(pattern, instead, line)
    return line


@pytest.mark.parametrize("page", sorted((ROOT / "docs/how-to").iterdir()), ids=lambda page: page.stem)
def test_a_how_to_page(page, cpu_build, stock_build, tiny_model, tmp_path):
    reader = Reader(tmp_path, [cpu_build, stock_build])
    if not any(line.startswith("forkctl init") for line in commands(page)):
        reader.type("forkctl init fork && cd fork")
    assert "".join(reader.type(cheap(line, tiny_model)) for line in commands(page))


def test_the_contributors_guide(cpu_build, tmp_path):
    clone = tmp_path / "clone"
    for name in ("forkctl", "patches", "builds", "matrices"):
        shutil.copytree(ROOT / name, clone / name, ignore=shutil.ignore_patterns("out"))
    shutil.copy(ROOT / "fork.yaml", clone)
    reader, printed = Reader(clone, [cpu_build], package=clone), ""
    reader.type("true")
    for language, code in blocks(ROOT / "CONTRIBUTING.md"):
        if language == "python":
            (clone / code.partition("\n")[0].removeprefix("# ")).write_text(code)
        elif language == "diff":
            reader.edit(code)
        for line in shell_lines(language, code):
            printed += reader.type(line + " --dry-run" if "LLAMA_MMAP_PREFETCH" in line else line)
    assert "CPU time" in table_heads(printed) and "LLAMA_MMAP_PREFETCH=0" in printed
    runs = [load_run(folder) for folder in sorted((clone / "results").iterdir())]
    assert [{"cpu_time" in m.metrics for m in run.measurements} for run in runs] == [{False}, {True}]
    assert (clone / "patches/series").read_text().split()[-1] == "make-prefetching-optional.patch"
    include = [f"-I{clone / 'llama.cpp' / folder}" for folder in ("include", "ggml/include")]
    subprocess.run(
        ["c++", "-fsyntax-only", "-std=c++17", *include, clone / "llama.cpp/src/llama-mmap.cpp"], check=True
    )
