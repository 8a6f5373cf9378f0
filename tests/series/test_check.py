import sys

import pytest

from forkctl.errors import ForkctlError, InputError
from forkctl.series.bisect import bisect, search
from forkctl.series.check import check
from forkctl.series.export import export
from forkctl.series.source import read_file
from tests.series.world import commit, files_of, git, source


def test_the_four_states(world):
    refs = [world.advance(**change) for change in ({"l20": "x"}, {"l3": "x"}, {"l5": "pad"}, {"l5": "x"})]
    (world.checkout / "README").write_text("mine")
    before = files_of(world.checkout), files_of(world.checkout / ".git"), world.definition()
    trials = list(check(world.fork, refs).values())
    assert [trial.fits[0].state for trial in trials] == ["clean", "merged", "upstream", "conflict"]
    assert [trial.fits[1].state for trial in trials] == ["clean"] * 4
    assert trials[3].fits[0].files == ("src/kv.cpp",)
    assert read_file(trials[1].source, "src/kv.cpp") == source("kv", l3="x", l5="pad").encode()
    assert [patch.name for patch in trials[2].source.patches] == ["pin.patch"]
    assert trials[3].source is None
    assert (files_of(world.checkout), files_of(world.checkout / ".git"), world.definition()) == before


def test_a_patch_is_not_blamed_for_the_conflict_of_one_that_it_builds_on(world):
    commit(world.checkout, "Kernel", {"src/other.cpp": source("other", l5="call"), "k.cu": source("k")})
    commit(world.checkout, "Tune", {"src/other.cpp": source("other", l5="CALL"), "k.cu": source("k", l9="9")})
    commit(world.checkout, "Clash", {"src/other.cpp": source("other", l5="CALL", l20="ours")})
    export(world.fork)
    edited = world.advance("other", l5="theirs", l20="theirs")
    deleted = commit(world.upstream, "Delete", {"src/other.cpp": None})
    trials = check(world.fork, [edited, deleted])
    clash = ("src/other.cpp",)
    assert [fit.files for fit in trials[edited].fits[2:]] == [clash, (), clash]
    assert [fit.files for fit in trials[deleted].fits[2:]] == [clash] * 3


@pytest.mark.slow
def test_bisect_finds_the_first_conflict(fresh):
    line = [fresh.advance(l20=str(n), **({"l5": "x"} if n >= 3 else {})) for n in range(6)]
    check(fresh.fork, [line[2]])  # a depth-1 commit in the middle must not cut the history
    culprit = bisect(fresh.fork, "pin", "master")
    assert culprit.commit.id == line[3]
    assert [fit.patch for fit in culprit.conflicts] == ["pad.patch"]
    assert not fresh.checkout.exists()


@pytest.mark.slow
def test_bisect_deepens_the_history_and_follows_first_parents(world):
    for number in range(70):
        world.advance(l20=str(number))
    git(world.upstream, "checkout", "-b", "side", "HEAD~3")
    world.advance("server", l5="x")
    git(world.upstream, "checkout", "master")
    git(world.upstream, "merge", "side")
    merge = git(world.upstream, "rev-parse", "HEAD")
    world.advance(l21="x")
    assert bisect(world.fork, "pin", "master").commit.id == merge


def test_bisect_checks_its_ends(world):
    world.advance(l20="x")
    with pytest.raises(ForkctlError, match="master was given as bad, but it is good"):
        bisect(world.fork, "pin", "master")
    with pytest.raises(InputError, match="not an ancestor"):
        bisect(world.fork, "master", "pin")


@pytest.mark.slow
def test_bisect_runs_a_command_in_a_fork_pinned_at_each_step(world):
    world.advance(l5="a conflict, which is skipped")
    world.advance(l3="merged")
    slow = commit(world.upstream, "Slow down", {"slow": ""})
    world.advance("other", l1="later")
    with world.fork.file.open("a") as file:
        file.write("variables: {MINE: switch}\ndefault_matrices: {cpu: my-matrix}\n")
    (world.root / "gate.sh").write_text(
        "forkctl export --check && grep -q $FORKCTL_BISECT_COMMIT fork.yaml || exit 200\n"
        "grep -qx pad llama.cpp/src/kv.cpp || exit 200\n"
        "grep -q MINE fork.yaml && grep -q my-matrix fork.yaml || exit 200\n"
        "mkdir -p results; touch results/$FORKCTL_BISECT_COMMIT; test ! -e llama.cpp/slow\n"
    )
    (world.checkout / "README").write_text("mine")
    before = files_of(world.checkout), world.definition()
    assert bisect(world.fork, "pin", "master", ["sh", "gate.sh"]).commit.id == slow
    assert (files_of(world.checkout), world.definition()) == before
    assert [path.name for path in (world.root / ".forkctl/bisect").iterdir()] == ["results"]
    assert not world.fork.results_dir.exists()


@pytest.mark.parametrize(("status", "message"), [(130, "ends the bisection"), (125, "cannot be tested")])
@pytest.mark.slow
def test_bisect_follows_gits_exit_statuses(world, status, message):
    world.advance(l20="x")
    with pytest.raises(ForkctlError, match=message):
        bisect(world.fork, "pin", "master", [sys.executable, "-Sc", f"raise SystemExit({status})"])
    assert not (world.root / ".forkctl/bisect").exists()


@pytest.mark.parametrize("skipped", [set(), {7}, {4, 5, 6, 12}])
def test_the_search_names_exactly_the_suspects(skipped):
    for first_bad in range(1, 17):
        verdicts = ["skip" if n in skipped else "bad" if n >= first_bad else "good" for n in range(17)]
        low = max(n for n in range(17) if verdicts[n] == "good")
        assert search(range(17), verdicts.__getitem__) == range(low + 1, verdicts.index("bad") + 1)
