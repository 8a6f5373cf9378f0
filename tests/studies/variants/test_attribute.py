import json
import shutil

import pytest

pytestmark = pytest.mark.slow


def test_each_patch_gets_its_own_gain_also_from_binaries_alone(
    call, fork_root, upstream, tmp_path, monkeypatch
):
    folders = call("attribute", "--build-only").stdout.strip().split(",")
    carried = [shutil.move(folder, tmp_path / f"build{number}") for number, folder in enumerate(folders)]
    monkeypatch.chdir(tmp_path)
    for folder in (fork_root, upstream.path):
        shutil.rmtree(folder)
    monkeypatch.setenv("CXX", "absent")

    words = ["--build", ",".join(map(str, carried)), "--env", "OTHER=1,2", "--rounds", 2, "--no-check-output"]
    table = call("attribute", *words, "-o", "run").stdout
    rows = json.loads(call("attribute", "run", "--format", "json", workload=False).stdout)

    assert [(row["patch"], row["verdict"], row["no_gain"]) for row in rows] == [
        ("stock", None, False),
        ("quick", "faster", False),
        ("idle", "same", True),
        ("quicker", "faster", False),
    ]
    assert [row["ratio"] for row in rows[1:]] == pytest.approx([10 / 8, 1, 8 / 4])
    assert rows[-1]["ratio_so_far"] == pytest.approx(10 / 4)
    assert "or slower): idle." in " ".join(table.split()) and "first value of OTHER" in " ".join(
        table.split()
    )
    assert "+100.0% faster" in call("attribute", "run", "--format", "svg", workload=False).stdout
    assert "data:image/svg" in (tmp_path / "run/attribution.html").read_text()


def test_patches_between_two_named_builds_share_a_row(call):
    words = ["--build", "cpu:stock,cpu:upto=idle,cpu", "--rounds", 2, "--no-check-output", "--format", "json"]
    rows = json.loads(call("attribute", *words).stdout)
    assert [(row["patch"], row["ratio"]) for row in rows] == [
        ("stock", None),
        ("quick + idle", pytest.approx(10 / 8)),
        ("quicker", pytest.approx(8 / 4)),
    ]


def test_a_series_with_nothing_to_share_out_is_refused(call, fork_root):
    assert "not the series" in call("attribute", "--build", "cpu:stock", status=2).stderr
    (fork_root / "patches/series").write_text("")
    assert "has no patches" in call("attribute", status=2).stderr
