"""Hunks in code that repeats itself, where git and GNU patch take the nearest place that fits."""

import random
import re

import pytest

from forkctl.errors import ForkctlError
from forkctl.series import importing, sequence
from forkctl.series.apply import apply
from forkctl.series.export import export
from forkctl.series.patches.twins import TwinError
from tests.series.test_import import pin_to
from tests.series.test_properties import AM, SEEDS, History
from tests.series.world import commit, git

FILE = "src/twins.c"


def code(*names, top=0, fixed="", **bodies):
    """Functions that differ only in their names, of 14 lines each, below `top` lines of comments."""
    text = "".join(f"// note {n}\n" for n in range(top))
    for name in names:
        body = [f"    step({n});\n" for n in range(11)]
        if name in fixed:
            body[5] = "    fixed();\n"
        for at, line in bodies.get(name, {}).items():
            body[at] = f"    {line};\n"
        text += f"void {name}() {{\n{''.join(body)}}}\n\n"
    return text


def mail_for(world, before, after, pinned, *, original=False):
    """Pins `pinned`. The file `before` is in upstream's history only if `original`."""
    author = world.upstream
    if not original:
        git(world.folder, "init", "-q", "--template=", author := world.folder / "author")
    start = commit(author, "Before", {FILE: before})
    commit(author, "Fix it", {FILE: after})
    text = git(author, "format-patch", "-1", "--stdout") + "\n"
    git(author, "reset", "-q", "--hard", start)
    pin_to(world, commit(world.upstream, "Moved", {FILE: pinned}))
    apply(world.fork)
    return text


def plain(text):
    return text[text.index("--- a/") : text.index("-- \n")]


def headless(text):
    return re.sub(r"(?m)^(@@ .* @@).*", r"\1", text)


def imported(world, text):
    importing.start(world.fork, "fix.patch", content=text.encode())
    return (world.checkout / FILE).read_text()


def listed(world, text):
    (world.patches / "fix.patch").write_text(text)
    world.list("pad.patch", "pin.patch", "fix.patch")
    apply(world.fork)
    return (world.checkout / FILE).read_text()


def by_git(world, text):
    git(world.upstream, *AM[1:], input=text.encode())
    return (world.upstream / FILE).read_text()


@pytest.mark.parametrize(("use", "form"), [(imported, str), (listed, plain)])
def test_the_function_in_the_heading_decides(world, use, form):
    text = mail_for(world, code(*"ab"), code(*"ab", fixed="b"), code(*"ab", top=12))
    assert use(world, form(text)) == code(*"ab", top=12, fixed="b")
    assert by_git(world, text) == code(*"ab", top=12, fixed="a")


@pytest.mark.parametrize("use", [imported, listed])
def test_the_original_file_decides(world, use):
    text = mail_for(world, code(*"ab"), code(*"ab", fixed="b"), code(*"ab", top=12), original=True)
    assert use(world, headless(text)) == code(*"ab", top=12, fixed="b")


def test_the_original_file_shows_that_the_only_place_left_is_a_twin(world):
    moved = {"b": {2: "newer()"}}
    text = mail_for(world, code(*"ab"), code(*"ab", fixed="b"), code(*"ab", **moved), original=True)
    assert imported(world, text) == code(*"ab", fixed="b", **moved)
    assert by_git(world, text) == code(*"ab", fixed="a", **moved)


@pytest.mark.parametrize(
    ("names", "fixed", "after"),
    [("ab", "ab", {}), ("abcd", "b", {"d": {5: "last()"}})],
    ids=["the order", "a neighbour's offset"],
)
def test_the_other_hunks_decide(world, names, fixed, after):
    own = {"d": {5: "only_here()"}}
    before, pinned = code(*names, **own), code(*names, top=12, **own)
    text = mail_for(world, before, code(*names, fixed=fixed, **after), pinned)
    assert imported(world, headless(text)) == code(*names, top=12, fixed=fixed, **after)


@pytest.mark.parametrize(("use", "form"), [(imported, str), (imported, plain), (listed, str)])
def test_a_hunk_that_nothing_places_is_refused_and_the_advice_works(world, use, form):
    text = form(headless(mail_for(world, code(*"ab"), code(*"ab", fixed="b"), code(*"ab", top=12))))
    world.fork.file.write_text("format: 2\n" + world.fork.file.read_text())
    before = world.definition(), world.git("rev-parse", "HEAD")
    with pytest.raises(ForkctlError, match=r"fix.patch:\d+: .* of src/twins.c, at lines 16, 30,") as error:
        use(world, text)
    assert world.git("rev-parse", "HEAD") == before[1] and not world.git("status", "--porcelain")
    assert use is listed or world.definition() == before[0]
    line = re.search("`(@@.*?)`", error.value.fix)[1].replace("N", "30")
    assert use(world, re.sub("@@.*", line, text)) == code(*"ab", top=12, fixed="b")


def test_a_twin_that_came_to_the_stated_line_is_not_taken(world):
    text = mail_for(world, code(*"ab"), code(*"ab", fixed="b"), code(*"anb"))
    with pytest.raises(ForkctlError, match="several places"):
        imported(world, text)
    assert by_git(world, text) == code(*"anb", fixed="n")


def test_a_stated_line_counts_for_nothing_once_the_hunk_above_has_moved(world):
    own = {"a": {5: "only_here()"}}
    moved = code("a", top=13, **own) + "\n" + code(*"bc")  # b is now where c was
    text = mail_for(world, code(*"abc", **own), code(*"abc", fixed="c"), moved)
    with pytest.raises(ForkctlError, match="several places"):
        imported(world, headless(text))


def test_a_twin_that_has_the_change_does_not_stand_for_the_others(world):
    text = mail_for(world, code(*"ab"), code(*"ab", fixed="b"), code(*"abc", top=3, fixed="c"))
    with pytest.raises(ForkctlError, match="several places"):
        imported(world, headless(text))


@pytest.mark.parametrize("original", [True, False])
def test_a_conflict_at_the_right_place_is_not_dodged_in_a_twin(world, original):
    moved = {"b": {5: "newer()"}}
    text = mail_for(world, code(*"ab"), code(*"ab", fixed="b"), code(*"ab", **moved), original=original)
    with pytest.raises(sequence.ConflictError):
        imported(world, text)
    marked = (world.checkout / FILE).read_text()
    assert marked.startswith(code("a")) and "    newer();\n=======\n    fixed();\n" in marked


def test_a_change_that_the_fork_has_is_not_made_again_in_a_twin(world):
    fixed = code(*"ab", fixed="b")
    assert imported(world, plain(mail_for(world, code(*"ab"), fixed, fixed))) == fixed


def test_the_checkouts_history_shows_a_twin_without_a_heading(world):
    moved = {"b": {2: "newer()"}}
    text = mail_for(world, code(*"ab"), code(*"ab", fixed="b"), code(*"ab"))
    commit(world.checkout, "Newer", {FILE: code(*"ab", **moved)})
    export(world.fork)
    assert imported(world, headless(text)) == code(*"ab", fixed="b", **moved)


@pytest.mark.parametrize("form", [str, plain])
def test_a_series_of_format_1_keeps_the_nearest_place_and_export_settles_it(world, caplog, form):
    text = form(headless(mail_for(world, code(*"ab"), code(*"ab", fixed="a"), code(*"ab", top=2))))
    assert world.fork.format == 1
    assert listed(world, text) == code(*"ab", top=2, fixed="a")
    assert "forkctl export" in caplog.text
    assert world.export_and_reapply().changes == {"fix.patch": "updated"}
    assert (world.checkout / FILE).read_text() == code(*"ab", top=2, fixed="a")
    assert not export(world.fork).changes


@pytest.mark.parametrize("seed", SEEDS)
def test_without_the_original_a_hunk_reaches_its_own_function_or_none(tmp_path, seed):
    history, draw, applied = History(tmp_path, seed), random.Random(seed), 0
    for _ in range(6):
        names = list("abcde")
        fixed = "".join(draw.sample(names, draw.randint(1, 3)))
        commit(history.repo, "Before", {FILE: code(*names)})
        commit(history.repo, "Fix it", {FILE: code(*names, fixed=fixed)})
        text = git(history.repo, "format-patch", "-1", "--stdout") + "\n"
        for new in "xy"[: draw.randint(0, 2)]:
            names.insert(draw.randint(0, len(names)), new)
        top = draw.choice([0, 1, 7, 13, 14, 30])
        moved = commit(history.repo, "Moved", {FILE: code(*names, top=top)})
        right = history.tree(commit(history.repo, "Right", {FILE: code(*names, top=top, fixed=fixed)}))
        for form in (str, plain):
            ours = history.ours(moved, form(text).encode())
            assert ours == right or isinstance(ours, TwinError)
            applied += ours == right
    assert applied
