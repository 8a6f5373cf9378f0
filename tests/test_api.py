import re
from pathlib import Path

import forkctl
from forkctl.measure.execute import schedule


def test_the_public_api_is_what_the_manual_lists():
    manual = (Path(forkctl.__file__).parent.parent / "docs/architecture.md").read_text()
    section = manual.partition("## From Python")[2].partition("\n## ")[0]
    listed = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (.*?) \|", section, re.MULTILINE)))
    assert sorted(listed) == sorted(forkctl.__all__)
    assert all(getattr(forkctl, name) for name in forkctl.__all__)
    assert not hasattr(forkctl, "nothing")


def test_measure_is_the_function_although_a_package_has_its_name():
    assert forkctl.measure is schedule.measure
