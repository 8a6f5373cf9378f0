"""Plans the upgraded series: the bundled patches, each followed by the user's edits to it, and the user's own."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from forkctl.errors import InputError
from forkctl.fork import Upstream
from forkctl.series import commits, three_way
from forkctl.series.commits import Commit, Description
from forkctl.series.git import Git, scratch
from forkctl.series.patches import mail, naming, quilt, stack
from forkctl.series.patches.mail import Mail
from forkctl.series.patches.quilt import PatchFile
from forkctl.series.patches.stack import Entry
from forkctl.series.sequence import Ready
from forkctl.series.upgrade import texts
from forkctl.series.upstream import fetching, store

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Series:
    pin: Upstream
    patches: Sequence[PatchFile]


@dataclass(frozen=True)
class Plan:
    """The fields of the same names in a `Rebase`."""

    todo: list[Entry] = field(default_factory=list)
    texts: dict[str, str] = field(default_factory=dict)
    folds: dict[str, str] = field(default_factory=dict)


def plan(ready: Ready, old: Series, new: Series) -> Plan:
    with scratch(ready.checkout.git.objects) as git:
        return _Planner(ready, git, old, new).plan()


@dataclass(frozen=True)
class _Planner:
    """A patch goes by its name in the old series, or else by its own: either side may have renamed it."""

    ready: Ready
    git: Git
    old: Series
    new: Series
    result: Plan = field(default_factory=Plan)

    def plan(self) -> Plan:
        base = {patch.name: patch for patch in self.old.patches}
        own = _identified(quilt.load(self.ready.fork, warn=False), base)
        new = _identified(self.new.patches, base)
        for key in _order([*base], [*own], [*new]):
            if key not in base and key in own and key in new:
                if _read(own[key]).description.subject != _read(new[key]).description.subject:
                    raise _clash(key)
                self._keep(own[key])
            elif key not in base and key in own:
                self._keep(own[key])
            elif key not in base:
                self._take(new[key], new[key].name)
            elif key not in own:
                if key in new:
                    log.info("Leaving out %s, which you took out of the series.", new[key].name)
            elif key not in new:
                self._add_edits(base[key], own[key], own[key].name)
            elif new[key].name == key and _same(base[key], new[key]) and not _same(base[key], own[key]):
                self._keep(own[key])
            else:
                name = new[key].name if own[key].name == key else own[key].name
                self._take(new[key], name, base[key], own[key])
                self._add_edits(base[key], own[key], name)
        return self.result

    def _keep(self, patch: PatchFile) -> None:
        self._append(patch.name, dict(self.ready.state.entries)[patch.name])

    def _take(
        self, patch: PatchFile, name: str, base: PatchFile | None = None, own: PatchFile | None = None
    ) -> None:
        fork = self.ready.fork
        is_unlisted = not (own and own.name == name) and (fork.patches_dir / name).exists()
        if is_unlisted and PatchFile.read(fork, name).sha256 != patch.sha256:
            raise _clash(name)
        commit = self._new_commits[patch.name]
        about, text = commit.description, patch.content
        if base and own:
            before, now = _read(base), _read(own)
            about = _merged(before.description, now.description, about, name)
            if (now.preface, now.notes) != (before.preface, before.notes):
                text = own.content  # it is written anew, and keeps those notes
        self._append(name, commits.write(self.git, commit.tree, commit.parents[0], about))
        self.result.texts[name] = commits.decode(text)

    def _add_edits(self, base: PatchFile, own: PatchFile, name: str) -> None:
        """They are what tells the user's patch from the old one, once that is merged onto the same files."""
        if _same(base, own):
            return
        before = self._old_commits[base.name]
        now = commits.read(self.git, dict(self.ready.state.entries)[own.name])
        unedited = three_way.merge(self.git, before.parents[0], now.parents[0], before.id, base.name).tree
        if unedited == now.tree:
            return
        about = replace(now.description, subject=f"Edits to {name.removesuffix('.patch')}", body="")
        parent = commits.write(self.git, unedited, now.parents[0], about)
        taken = [path.name for path in self.ready.fork.patches_dir.glob("*")]
        label = naming.new_name(about.subject, [*taken, *dict(self.result.todo)])
        if name not in dict(self.result.todo):
            log.warning("forkctl no longer comes with %s. Your edits to it become %s.", name, label)
        self._append(label, commits.write(self.git, now.tree, parent, about))
        self.result.folds[label] = name

    def _append(self, name: str, commit: str) -> None:
        if name in dict(self.result.todo):
            raise _clash(name)
        self.result.todo.append(Entry(name, commit))

    @cached_property
    def _old_commits(self) -> dict[str, Commit]:
        return self._commits(self.old)

    @cached_property
    def _new_commits(self) -> dict[str, Commit]:
        return self._commits(self.new)

    def _commits(self, series: Series) -> dict[str, Commit]:
        fork = self.ready.fork
        pin = series.pin.model_copy(update={"url": fork.upstream.url})
        base = fetching.fetch_pin(replace(fork, upstream=pin))
        entries = stack.build(base, series.patches)
        commits.copy(store.repository(), self.ready.checkout.git, base, [entry.commit for entry in entries])
        return {name: commits.read(self.git, commit) for name, commit in entries}


def _identified(series: Sequence[PatchFile], base: dict[str, PatchFile]) -> dict[str, PatchFile]:
    """Each patch under its name in `base`. One with another name is known by its subject."""
    names = {patch.name for patch in series}
    gone = {_read(patch).description.subject: name for name, patch in base.items() if name not in names}
    return {p.name if p.name in base else gone.pop(_read(p).description.subject, p.name): p for p in series}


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


def _read(patch: PatchFile) -> Mail:
    return mail.parse(patch.content, patch.name)


def _same(one: PatchFile, other: PatchFile) -> bool:
    return (one.sha256, one.options) == (other.sha256, other.options)


def _clash(name: str) -> InputError:
    return InputError(
        f"forkctl now comes with a patches/{name}, and you have another patch of that name.",
        "Rename your file, and its line in patches/series if it has one.",
    )
