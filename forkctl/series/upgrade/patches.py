"""Plans the upgraded series: the bundled patches, each followed by the user's edits to it, and the user's own."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from forkctl.errors import InputError
from forkctl.series import commits, three_way
from forkctl.series.commits import Commit, Description
from forkctl.series.git import Git, scratch
from forkctl.series.patches import naming, patching, quilt, stack
from forkctl.series.patches.origins import Original
from forkctl.series.patches.quilt import PatchFile
from forkctl.series.patches.stack import Entry
from forkctl.series.sequence import Ready
from forkctl.series.template import Version
from forkctl.series.upgrade import texts
from forkctl.series.upgrade.lineage import Lineage
from forkctl.series.upgrade.names import FOLDED
from forkctl.series.upstream import fetching, store

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """The first three are the fields of the same names in a `Rebase`."""

    todo: list[Entry] = field(default_factory=list)
    texts: dict[str, str] = field(default_factory=dict)
    folds: dict[str, str] = field(default_factory=dict)
    successors: dict[str, str | None] = field(default_factory=dict)
    """For each name that leaves the series, the patch that has its code now."""


def plan(ready: Ready, old: Version, new: Version) -> Plan:
    with scratch(ready.checkout.git.objects) as git:
        base = {patch.name: patch for patch in old.patches}
        own = _identified(quilt.load(ready.fork, warn=False), base)
        return _Planner(ready, git, (old, new), base, own, _identified(new.patches, base)).plan()


@dataclass(frozen=True)
class _Planner:
    """A patch goes by its name in the old series, or else by its own: either side may have renamed it."""

    ready: Ready
    git: Git
    series: tuple[Version, Version]
    base: dict[str, PatchFile]
    own: dict[str, PatchFile]
    new: dict[str, PatchFile]
    result: Plan = field(default_factory=Plan)

    def plan(self) -> Plan:
        base, own, new = self.base, self.own, self.new
        removed = [key for key in reversed(base) if key not in own]
        edited = [key for key in base if key in own and not _same(base[key], own[key])]
        untouched = [key for key in edited if self._is_untouched(key)]
        order = self._sequence(removed)
        edits = self._placed(order, [*removed, *(key for key in edited if key not in untouched)])
        for key in order:
            name = own[key].name if key in own and (own[key].name != key or key not in new) else new[key].name
            if key in untouched or (key in own and key not in base):
                if key in new and key not in base and own[key].subject != new[key].subject:
                    raise _clash(key)
                self._append(own[key].name, self._own_commits[own[key].name])
            elif key in new:
                self._take(new[key], name, base.get(key), own.get(key))
                if (edited or own.keys() != base.keys()) and (doubts := self._lineage.doubts(key)):
                    edits.setdefault(key, []).append((key, doubts))
            for source, change in edits.get(key, ()):
                self._add_edits(source, change, name)
            if key in base and key in own and name == key and key not in new:
                heir = self._folded.get(key)
                self.result.successors[key] = heir and (own.get(heir) or new[heir]).name
            elif key in own and name != own[key].name:
                self.result.successors[key] = name
        return self.result

    def _is_untouched(self, key: str) -> bool:
        """Whether forkctl has changed neither this patch nor any code that the user's version takes back."""
        if key not in self.new or self.new[key].name != key or not _same(self.base[key], self.new[key]):
            return False
        commit = self._own_commits[self.own[key].name]
        return not self._lineage.undone_by(f"{commit}^", commit)

    def _sequence(self, removed: Collection[str]) -> list[str]:
        """A patch of the user's that takes back bundled code follows that code."""
        order = _order([*self.base], [*self.own], [*self.new])
        order = [key for key in order if not (removed and self._stays_out(key, removed))]
        for key in [key for key in reversed(order) if key in self.own and key not in self.base]:
            commit = self._own_commits[self.own[key].name]
            later = {key, *self._lineage.undone_by(f"{commit}^", commit)}
            place = max(index for index, other in enumerate(order) if other in later)
            order.insert(place, order.pop(order.index(key)))
        return order

    def _placed(self, order: Sequence[str], keys: Sequence[str]) -> dict[str, list[tuple[str, Original]]]:
        """What the user did to each of these old patches, under the last of the new ones that has its code."""
        edits: dict[str, list[tuple[str, Original]]] = {}
        for key in keys:
            if change := self._edit(key) if key in self.own else self._removal(key, order):
                homes = {self._folded.get(key, key), *self._lineage.undone_by(*change)}
                homes |= self._heirs(key, self.git.changes(*change)).keys()
                place = next(other for other in reversed(order) if other in homes)
                edits.setdefault(place, []).append((key, change))
        return edits

    def _stays_out(self, key: str, removed: Collection[str]) -> bool:
        """A patch that the user took out, or that is made of such, unless it now holds code that they kept."""
        if key in self.own or key not in self.new:
            return key not in self.own
        folded = {old for old, heir in self._folded.items() if heir == key}
        sources = folded | {old for old, heir in self._lineage.moves if heir == key}
        if kept := sorted(sources.difference(removed)):
            if key in removed:
                log.warning("%s now holds code of %s, so it is back, less what you took out.", key, kept[0])
            return False
        if key in removed or folded or (sources and self._lineage.is_mostly_inherited(key)):
            log.info("Leaving out %s, whose code you took out of the series.", self.new[key].name)
            return True
        return False

    def _heirs(self, key: str, files: Collection[str]) -> dict[str, set[str]]:
        """The other patches that now have lines of this one, each with those of the files that it has them in."""
        moves = self._lineage.moves.items()
        found = {
            heir: {path for path, _ in lines if path in files} for (old, heir), lines in moves if old == key
        }
        return {heir: paths for heir, paths in found.items() if paths}

    def _removal(self, key: str, order: Collection[str]) -> Original | None:
        """The reverse of a patch that the user took out, in the files where the new series has its code."""
        commit = self._lineage.old[key]
        changed = self.git.changes(commit.parents[0], commit.tree).keys()
        paths = {path for heir, some in self._heirs(key, changed).items() if heir in order for path in some}
        if (home := self._folded.get(key, key)) in order:
            paths |= changed & self.git.changes(f"{self._lineage.new[home].id}^", self._lineage.new[home].id)
        files = patching.listing(self.git, commit.parents[0])
        without = self.git.edit_tree(commit.tree, {path: files.get(path) for path in paths})
        return Original(commit.tree, without) if paths else None

    def _edit(self, key: str) -> Original | None:
        """What tells the user's patch from the old one, once that is merged onto the same files."""
        before = self._lineage.old[key]
        now = commits.read(self.git, self._own_commits[self.own[key].name])
        unedited = three_way.merge(self.git, before.parents[0], now.parents[0], before.id, key).tree
        return None if unedited == now.tree else Original(unedited, now.tree)

    def _take(self, patch: PatchFile, name: str, base: PatchFile | None, own: PatchFile | None) -> None:
        fork = self.ready.fork
        is_unlisted = not (own and own.name == name) and (fork.patches_dir / name).exists()
        if is_unlisted and PatchFile.read(fork, name).sha256 != patch.sha256:
            raise _clash(name)
        commit = self._new_commits[patch.name]
        about, text = commit.description, patch.content
        if base and own:
            before, now = base.mail, own.mail
            about = _merged(before.description, now.description, about, name)
            if (now.preface, now.notes) != (before.preface, before.notes):
                text = own.content  # it is written anew, and keeps those notes
        self._append(name, commits.write(self.git, commit.tree, commit.parents[0], about))
        self.result.texts[name] = commits.decode(text)

    def _add_edits(self, key: str, change: Original, name: str) -> None:
        """A step of their own, which is then folded into the patch `name` if the series has it."""
        old = self.own[key].name if key in self.own else key
        about = (self.own.get(key) or self.base.get(key) or self.new[key]).mail.description
        about = replace(about, subject=f"Edits to {old.removesuffix('.patch')}", body="")
        taken = [path.name for path in self.ready.fork.patches_dir.glob("*")]
        label = naming.new_name(about.subject, [*taken, *dict(self.result.todo)])
        if name not in dict(self.result.todo):
            log.warning("forkctl no longer comes with %s. Your edits to it become %s.", old, label)
        elif name not in (old, key in self.new and self.new[key].name):
            log.warning(
                "Code of %s is now in %s, so what you changed or took out is carried there.", old, name
            )
        self._append(label, change.commit(self.git, self.ready.state.base, about))
        self.result.folds[label] = name

    def _append(self, name: str, commit: str) -> None:
        if name in dict(self.result.todo):
            raise _clash(name)
        self.result.todo.append(Entry(name, commit))

    @cached_property
    def _own_commits(self) -> dict[str, str]:
        return dict(self.ready.state.entries)

    @cached_property
    def _folded(self) -> dict[str, str]:
        return {
            old: heir
            for old, heir in FOLDED.items()
            if old in self.base.keys() - self.new and heir in self.new
        }

    @cached_property
    def _lineage(self) -> Lineage:
        """Only a fork with patches or edits of its own needs the old series as commits."""
        new = {key: self._new_commits[patch.name] for key, patch in self.new.items()}
        return Lineage(
            self.git, self._commits(self.series[0]), new, (self.ready.state.base, self.ready.state.head)
        )

    @cached_property
    def _new_commits(self) -> dict[str, Commit]:
        return self._commits(self.series[1])

    def _commits(self, series: Version) -> dict[str, Commit]:
        if not series.patches:  # nor is its pin needed
            return {}
        base = fetching.fetch_other(self.ready.fork, series.pin)
        entries = stack.build(base, series.patches)
        commits.copy(store.repository(), self.ready.checkout.git, base, [entry.commit for entry in entries])
        return {name: commits.read(self.git, commit) for name, commit in entries}


def _identified(series: Sequence[PatchFile], base: dict[str, PatchFile]) -> dict[str, PatchFile]:
    """Each patch under its name in `base`. One with another name is known by its subject."""
    names = {patch.name for patch in series}
    gone = {patch.subject: name for name, patch in base.items() if name not in names}
    return {p.name if p.name in base else gone.pop(p.subject, p.name): p for p in series}


def _order(base: list[str], own: list[str], new: list[str]) -> list[str]:
    """The bundled order, unless only the user has changed it."""
    shared = {*base} & {*own} & {*new}
    before, ours, theirs = ([key for key in keys if key in shared] for keys in (base, own, new))
    last_bundled = max((i for i, key in enumerate(own) if key in base), default=-1)
    inner, on_top = own[: last_bundled + 1], own[last_bundled + 1 :]
    if ours != before and theirs == before:
        order = _weave(inner, [key for key in new if key not in on_top])
    else:
        if ours not in (before, theirs):
            log.warning(
                "You and forkctl have both reordered the bundled patches. They are now in forkctl's order."
            )
        order = _weave(new, inner, replaced={*base} - {*new})
    return [*dict.fromkeys([*order, *on_top])]


def _weave(first: list[str], second: list[str], replaced: Collection[str] = ()) -> list[str]:
    """`first`, with each item that only `second` has right after all that precede it there.

    What has `replaced` an item may be anywhere, so whatever could build on such a one goes to the end.
    """
    order = list(first)
    for index, key in enumerate(second):
        if key in replaced:
            order.append(key)
        elif key not in order:
            order.insert(max((order.index(earlier) + 1 for earlier in second[:index]), default=0), key)
    return order


def _merged(base: Description, own: Description, new: Description, name: str) -> Description:
    body = texts.by_line(*(f"{about.body}\n" for about in (base, own, new)))
    if not body.clean:
        log.warning("You and forkctl have both reworded %s. It keeps your message.", name)
    edited = {key: value for key, value in vars(own).items() if value != vars(base)[key]}
    return replace(replace(new, **edited), body=body.text.strip("\n") if body.clean else own.body)


def _same(one: PatchFile, other: PatchFile) -> bool:
    return (one.sha256, one.options) == (other.sha256, other.options)


def _clash(name: str) -> InputError:
    return InputError(
        f"forkctl now comes with a patches/{name}, and you have another patch of that name.",
        "Rename your file, and its line in patches/series if it has one.",
    )
