import shutil
from pathlib import Path

import pytest

from forkctl.builds.binaries import Build
from forkctl.builds.lean import overlay

pytestmark = pytest.mark.slow

QUICK = ("--rounds", 2, "--no-check-output")
# Prints as upstream's does, with one case whose result and time are filled in.
TESTER = r"""#!/bin/sh
# ggml_backend_cpu_set_use_ref
if [ "$1" = perf ]; then
  echo '  ADD(type=f32,ne=[8,1]):       8188 runs -     2.00 us/run -  1 kB/run'
  echo '  ROPE(type=f32,n_dims=128):    8188 runs -     {time} us/run -  1 kB/run'
  exit
fi
printf '  ADD(type=f32,ne=[8,1]): \033[1;32mOK\033[0m\n  SUM(type=q4_0): not supported [CPU]\n'
case {result} in
  OK) printf '  ROPE(type=f32,n_dims=128): \033[1;32mOK\033[0m\n  2/2 tests passed\n';;
  ONCE) if [ -e "$0.seen" ]; then printf '  ROPE(type=f32,n_dims=128): OK\n  2/2 tests passed\n'; exit; fi
    touch "$0.seen"; printf '  ROPE(type=f32,n_dims=128): FAIL\n  1/2 tests passed\n'; exit 1;;
  FAIL) printf '[ROPE] ERR = 0.1 > 0.001   ROPE(type=f32,n_dims=128): \033[1;31mFAIL\033[0m\n'
    echo '  1/2 tests passed'; exit 1;;
  *) echo 'rope.cu:1: GGML_ASSERT(n > 0) failed'; kill -SEGV $$;;
esac
"""


def test_a_pull_request_is_compared_with_its_merge_base(call, upstream, fork_root):
    upstream.commit({"costs/later": "2\n"})
    upstream.branch("pull/7/head", {"costs/idea": "-2\n"})
    upstream.commit({"costs/latest": "30\n"})

    page = call("review", "pull/7/head", *QUICK, "-o", "alone", status=3).stdout
    on_fork = call("review", "pull/7/head", "--on-fork", *QUICK, "--skip", "op-speed", status=3).stdout

    assert "Faster: generation speed +20.0%" in page and "Faster: generation speed +100.0%" in on_fork
    assert page.endswith("Missing, and so not passed: quality, operation tests, operation speed.\n")
    assert "has no llama-perplexity" in page and "has no test-backend-ops" in page
    assert not (fork_root / "llama.cpp").exists()

    upstream.branch("pull/7/head", {"costs/idea": "5\n"}, start="pull/7/head")
    (fork_root / "alone/measurements/0001-c2.json").unlink()
    assert "+20.0%" in call("review", "--resume", "alone", workload=False, status=3).stdout
    assert "does harm. Slower: generation" in call("review", "pull/7/head", *QUICK, status=1).stdout


def test_a_change_that_does_not_build_is_a_clear_error(call, upstream, fork_root):
    upstream.branch("broken", {"make.sh": "echo 'error: no such thing'; exit 1\n"})
    assert "no such thing" in call("review", "broken", status=1).stderr
    assert not (fork_root / "results").exists()


@pytest.mark.parametrize(("complaint", "status"), [("NONE", 0), ("ROPE", 1)])
def test_a_nan_in_memory_that_upstream_never_set_is_no_failure(
    call, faulty_build, tmp_path, complaint, status
):
    nan = TESTER.replace("[ROPE] ERR = 0.1 > 0.001", f"[{complaint}] NaN at index 7 (CUDA0=-nan CPU=-nan)")
    for name, result in (("a", "OK"), ("b", "FAIL")):
        folder = shutil.copytree(faulty_build, tmp_path / name)
        exporter = '#!/bin/sh\nfor last; do :; done; echo 1 > "$last"\n'
        for program, script in (("backend", nan.format(result=result, time=1)), ("export-graph", exporter)):
            (folder / f"test-{program}-ops").write_text(script)
            (folder / f"test-{program}-ops").chmod(0o755)
    words = ["--build", f"{tmp_path / 'a'},{tmp_path / 'b'}", "--skip", "quality", "--skip", "op-speed"]
    assert "passed 1 case (the models' operations" in call("review", *words, *QUICK, status=status).stdout


@pytest.mark.parametrize("lean", [False, True])
def test_a_lean_build_is_known_without_its_record(faulty_build, tmp_path, lean):
    folder = shutil.copytree(faulty_build, tmp_path / "bin")
    guard = Path(overlay.__file__).with_name("templates").joinpath("lean.cpp").read_bytes()
    (folder / "libggml-cuda.so").write_bytes(guard if lean else b"every kernel")
    assert Build.open(folder, "copied").is_lean() == lean


@pytest.mark.parametrize(
    ("before", "after", "status", "finding"),
    [
        ("OK", "OK", 0, "passed 2 cases"),
        ("OK", "FAIL", 1, "1 failed only with the change"),
        ("OK", "ONCE", 0, "1 of them failed once"),
        ("ONCE", "FAIL", 1, "1 failed only with the change"),
        ("FAIL", "FAIL", 0, "1 more failed with and without the change"),
        ("OK", "crash", 1, "GGML_ASSERT"),
        ("crash", "crash", 3, "stops on both builds"),
    ],
)
def test_operations_fail_a_review_only_if_the_change_broke_them(
    call, faulty_build, tmp_path, before, after, status, finding
):
    for name, result, time in (("a", before, "5.00"), ("b", after, "4.00")):
        tester = shutil.copytree(faulty_build, tmp_path / name) / "test-backend-ops"
        tester.write_text(TESTER.format(result=result, time=time))
        tester.chmod(0o755)
    skips = ["--skip", "quality", *([] if before == after == "OK" else ["--skip", "op-speed"])]
    builds = f"{tmp_path / 'a'},{tmp_path / 'b'}"

    page = call("review", "--build", builds, "--ops", "ADD,ROPE", *QUICK, *skips, status=status).stdout

    assert finding in page and "No harm was found." not in page
    if "op-speed" not in skips:
        assert "| 5.00 | 4.00 | +25.0% | +25.0% to +25.0% | faster |" in page and "| ADD" not in page
