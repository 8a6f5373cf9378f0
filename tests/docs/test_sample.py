"""The manual's sample run, which was measured on a GPU."""

import json
import shutil

from forkctl.runs.record import NO_DRAFTS
from tests.real import ROOT

SAMPLE = ROOT / "docs/sample"


def cells(forkctl, folder):
    return json.loads(forkctl("report", folder, "--format", "json").stdout)["cells"]


def test_its_report_is_todays(forkctl):
    """`forkctl report docs/sample -o docs/sample/report.md` renews it."""
    assert forkctl("report", SAMPLE, "--format", "md").stdout == (SAMPLE / "report.md").read_text()


def test_only_a_cell_that_never_drafted_is_said_to_have_drafted_nothing(forkctl, tmp_path):
    assert [cell["caveats"] for cell in cells(forkctl, SAMPLE)] == [[]] * 4

    copy = shutil.copytree(SAMPLE, tmp_path / "run")

    def caveats_without_drafts_in(rounds):
        for file in (copy / "measurements").glob(f"{rounds}-c4.json"):
            measurement = json.loads(file.read_text())
            measurement["sample"] |= {"speculative": False, "caveats": [NO_DRAFTS]}
            file.write_text(json.dumps(measurement))
        return [cell["caveats"] for cell in cells(forkctl, copy)]

    assert caveats_without_drafts_in("0000") == [[]] * 4
    assert caveats_without_drafts_in("*") == [[], [], [], [NO_DRAFTS]]
