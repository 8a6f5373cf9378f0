"""Describes the series and the checkout. Fetches nothing and changes nothing."""

from dataclasses import dataclass

from forkctl.fork import Fork
from forkctl.series.checkout import journal
from forkctl.series.checkout.repository import Checkout
from forkctl.series.patches import arrival, quilt
from forkctl.series.upgrade.files import Conflicts


@dataclass(frozen=True)
class PatchStatus:
    name: str
    subject: str
    files: int
    added: int
    removed: int
    upstream_status: str | None
    origin: str | None
    in_pin: str | None
    """For an imported patch that has reached the pin, what shows it."""


@dataclass(frozen=True)
class SeriesStatus:
    patches: tuple[PatchStatus, ...]
    checkout: str
    """The state of llama.cpp/ in words, with the next step if there is one."""
    unexported_commits: tuple[str, ...]
    """Their subjects."""
    uncommitted_files: tuple[str, ...]
    problems: tuple[str, ...]


def series_status(fork: Fork) -> SeriesStatus:
    listing = quilt.scan(fork)
    checkout = Checkout(fork.checkout)
    state = checkout.state()
    in_pin = arrival.in_pin(fork, listing.patches, state.base if state else None)
    rows = tuple(_describe(patch, in_pin.get(patch.name)) for patch in listing.patches)
    problems = (*listing.errors, *filter(None, map(_fault, listing.patches)), *listing.unlisted)

    if not state:
        foreign = fork.checkout.is_file() or any(fork.checkout.glob("*"))
        words = "not made by forkctl; move it elsewhere" if foreign else "not made yet; run `forkctl apply`"
        return SeriesStatus(rows, words, (), (), problems)

    interrupted = journal.is_interrupted(fork)
    commits = None if state.rebase or interrupted else checkout.unexported_commits(state)
    files = checkout.uncommitted(untracked=True)
    if interrupted:
        words = "a change was interrupted; `forkctl apply` finishes it"
    elif state.rebase:
        words = f"{state.rebase.stop}; run `forkctl {state.rebase.command} --continue` or `--abort`"
    elif waiting := Conflicts(fork).waiting():
        words = (
            f"an upgrade has stopped at {', '.join(waiting)}; run `forkctl upgrade --continue` or `--abort`"
        )
    elif operation := checkout.operation():
        words = f"a `git {operation}` is in progress"
    elif state.fingerprint != quilt.fingerprint(fork.upstream.commit, listing.patches):
        words = "out of date; run `forkctl apply`"
    elif commits is not None:
        words = "its commits differ from patches/; run `forkctl export`"
    else:
        words = "has uncommitted changes" if files else "up to date"
    return SeriesStatus(rows, words, tuple(commits or ()), tuple(files), problems)


def _fault(patch: quilt.PatchFile) -> str | None:
    if fault := patch.mail.fault:
        return f"patches/{patch.name}:{fault.line}: {fault.cause}"
    return None if patch.mail.parts or patch.files else f"patches/{patch.name} holds no readable diff."


def _describe(patch: quilt.PatchFile, in_pin: str | None) -> PatchStatus:
    diffs = [diff for part in patch.mail.parts for diff in part]
    marks = [line[0] for diff in diffs for hunk in diff.hunks for line in hunk.lines]
    added, removed = map(marks.count, "-+" if patch.reverse else "+-")
    added += sum(len(file.content.splitlines()) for file in patch.files if b"\0" not in file.content)
    files = len({diff.new or diff.old for diff in diffs}) + len(patch.files)
    about = patch.mail.description
    stated = next(iter(about.field("Upstream-Status")), None)
    return PatchStatus(patch.name, about.subject, files, added, removed, stated, about.origin or None, in_pin)
