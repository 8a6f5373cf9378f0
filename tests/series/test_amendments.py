"""Whatever versions came before, the tree is the one that the last version gives. TEST_SEEDS=50 tries more."""

import json
import os
import random

import pytest

from forkctl.series import importing, init, template, upgrade
from forkctl.series.apply import apply
from forkctl.series.export import export
from tests.series.world import World, commit, files_of, git, source

SEEDS = range(8, 8 + int(os.environ.get("TEST_SEEDS", 2)))
FILES = ("kv", "server", "other")
# Far enough apart to merge, and from line 5, which the fork's own patches change.
SPOTS = [(file, line) for file in FILES for line in (10, 15, 20, 25)]
OWN = {("kv", 5): "pad", ("server", 5): "pin"}


def sources(lines):
    """The three files, with the text that `lines` has for a file and a line."""
    return {f"src/{f}.cpp": source(f, **{f"l{n}": t for (g, n), t in lines.items() if g == f}) for f in FILES}


def checked_out(world):
    return {f"src/{name}": text.decode() for name, text in files_of(world.checkout / "src").items()}


def word(rng):
    return f"code {rng.random()}"


def amended(rng, steps):
    """The commits of a pull request after a round of review. None in a commit takes a line back."""
    steps, spots = [(title, dict(lines)) for title, lines in steps], [s for _, lines in steps for s in lines]
    lines = rng.choice(steps)[1]
    match rng.choice(["withdraw", "withdraw", "change", "grow", "take back", "drop"]):
        case "withdraw" if len(lines) > 1:
            del lines[rng.choice([*lines])]
        case "change":
            lines[rng.choice([*lines])] = word(rng)
        case "take back":
            steps.append((word(rng), {rng.choice(spots): None, rng.choice(SPOTS): word(rng)}))
        case "drop" if len(steps) > 1:
            del steps[rng.randrange(1, len(steps))]
        case _:
            steps.append((word(rng), {rng.choice(SPOTS): word(rng)}))
    return steps


@pytest.mark.parametrize("form", ["ref", "mails"])
@pytest.mark.parametrize("seed", SEEDS)
def test_importing_every_version_gives_the_tree_of_the_last(world, seed, form):
    rng = random.Random(f"{seed} {form}")
    steps = [(word(rng), {spot: word(rng) for spot in rng.sample(SPOTS, 3)}) for _ in range(2)]
    for version in range(3):
        git(world.upstream, "switch", "-qC", "topic", "master")
        lines = {}
        for title, changed in steps:
            lines = {spot: text for spot, text in (lines | changed).items() if text}
            commit(world.upstream, title, sources(lines), "--allow-empty")
        git(world.upstream, "switch", "-q", "master")
        mails = git(world.upstream, "format-patch", "--stdout", "master..topic").encode() + b"\n"
        content = mails if form == "mails" else None
        importing.start(world.fork, "topic", squash=rng.random() < 0.4, content=content)
        if not version:
            commit(world.checkout, "Mine", {"src/mine": "mine\n"})
            export(world.fork)
        assert checked_out(world) == sources(OWN | lines) | {"src/mine": "mine\n"}
        steps = amended(rng, amended(rng, steps))


def publish(world, patches):
    """Makes the series anew: a patch for each name, which changes those lines."""
    world.git("reset", "-q", "--hard", "upstream")
    lines = {}
    for name, changed in patches.items():
        lines |= changed
        if changed:
            commit(world.checkout, name, sources(lines))
    export(world.fork)
    return lines


def regrouped(rng, patches, frozen):
    """The next release, in which lines move between patches. It rewrites only lines that the user left alone."""
    patches = {name: dict(lines) for name, lines in patches.items() if lines}
    name, other = rng.sample([*patches], 2) if len(patches) > 1 else [*patches] * 2
    spot, new = rng.choice([*patches[name]]), f"Patch {rng.randrange(10**6)}"
    match rng.choice(["split", "move", "fold", "rename", "change"]):
        case "split":
            patches[new] = {spot: patches[name].pop(spot)}
        case "move":
            patches[other][spot] = patches[name].pop(spot)
        case "fold" if name != other:
            patches[other] |= patches.pop(name)
        case "rename":
            patches = {new if key == name else key: lines for key, lines in patches.items()}
        case "change" if spot not in frozen:
            patches[name][spot] = word(rng)
    return patches


@pytest.mark.parametrize("seed", SEEDS)
def test_upgrading_through_every_release_gives_the_last_with_the_users_edits(world, monkeypatch, seed):
    rng, bundle, user = random.Random(seed), world, World(world.folder / "user")
    file = bundle.fork.file
    file.write_text(file.read_text().replace("../upstream", json.dumps(str(bundle.upstream))))
    monkeypatch.setattr(template, "bundled_fork", lambda: bundle.fork)
    spots = rng.sample(SPOTS, 9)
    patches = {f"Patch {n}": {spot: word(rng) for spot in spots[n::3]} for n in range(3)}
    publish(bundle, patches)
    init.copy_bundled(user.root)
    apply(user.fork)

    # The user takes out a patch and a line of another, rewrites a line, and takes one back in a patch of their own.
    dropped, cut, kept = rng.sample([*patches], 3)
    (out, changed, _), undone = patches[cut], rng.choice([*patches[kept]])
    edits = dict.fromkeys([*patches[dropped], out, undone]) | {changed: "mine"}
    mine = {}
    for name in (name for name in patches if name != dropped):
        mine[name] = {s: "mine" if s == changed else text for s, text in patches[name].items() if s != out}
        if name == kept:
            mine["Undo"] = {undone: "{} line {}".format(*undone)}
    publish(user, mine)

    for _ in range(2):
        for _ in range(3):
            patches = regrouped(rng, patches, edits)
        lines = publish(bundle, patches)
        upgrade.start(user.fork)
        assert checked_out(user) == sources({spot: text for spot, text in (lines | edits).items() if text})
