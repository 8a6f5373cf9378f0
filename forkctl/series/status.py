"""Describes the series and the checkout. Fetches nothing and changes nothing."""

from dataclasses import dataclass

from forkctl.fork import Fork
from forkctl.series import journal, mail, patches
from forkctl.series.checkout import Checkout
from forkctl.series.git import Git, scratch


@dataclass(frozen=True)
class PatchStatus:
    name: str
    subject: str
    files: int
    added: int
    removed: int
    upstream_status: str | None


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
    listing = patches.scan(fork)
    with scratch() as git:
        rows = tuple(_describe(git, patch) for patch in listing.patches)
    unreadable = tuple(f"patches/{row.name} holds no readable diff." for row in rows if not row.files)
    problems = listing.errors + unreadable + listing.unlisted

    checkout = Checkout(fork.checkout)
    state = checkout.state()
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
        words = (
            f"a rebase to {state.rebase.ref} has stopped at {state.rebase.todo[0].name}; "
            "run `forkctl rebase --continue` or `--abort`"
        )
    elif operation := checkout.operation():
        words = f"a `git {operation}` is in progress"
    elif state.fingerprint != patches.fingerprint(fork.upstream.commit, listing.patches):
        words = "out of date; run `forkctl apply`"
    elif commits is not None:
        words = "its commits differ from patches/; run `forkctl export`"
    else:
        words = "has uncommitted changes" if files else "up to date"
    return SeriesStatus(rows, words, tuple(commits or ()), tuple(files), problems)


def _describe(git: Git, patch: patches.PatchFile) -> PatchStatus:
    content = mail.parse(patch.content, patch.name)
    numstat = git.run("apply", "--numstat", input=content.diff, check=False).text
    rows = [line.split("\t") for line in numstat.splitlines()]
    added, removed = (sum(int(row[i]) for row in rows if row[i] != "-") for i in (0, 1))
    files = len({row[2] for row in rows})
    return PatchStatus(
        patch.name, content.description.subject, files, added, removed, content.upstream_status
    )
