"""A stand-in for the fork, pinned elsewhere, in which `bisect --run` runs its command."""

import contextlib
import logging
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from forkctl import process, storage, userfile
from forkctl.fork import FOLDERS_FORMAT, Fork, Upstream
from forkctl.series import apply, commits
from forkctl.series.check import Trial
from forkctl.series.git import scratch
from forkctl.series.patches import mail, quilt
from forkctl.series.upstream import pin, remote, store

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sandbox:
    """It has its own pin, patches, checkout, builds and results, and links to the fork's other files."""

    original: Fork
    fork: Fork

    def run(self, trial: Trial, command: Sequence[str]) -> int:
        """Run the command on the series as merged in `trial`, and return its exit status."""
        self._pin(trial)
        path = os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)])
        env = os.environ | {"PATH": path, "PWD": str(self.fork.root), "FORKCTL_BISECT_COMMIT": trial.commit}
        with process.spawn(command, cwd=self.fork.root, env=env, stdout=2) as child:
            return child.wait()

    def _pin(self, trial: Trial) -> None:
        fork, original = self.fork, self.original
        with store.receiving():
            store.record(trial.commit)
        target = Upstream(url=remote.of(original), commit=trial.commit)
        fork.file.write_bytes(pin.new_file(target, **userfile.read(original.file, FOLDERS_FORMAT).data))
        shutil.rmtree(fork.patches_dir, ignore_errors=True)
        fork.patches_dir.mkdir()
        with scratch(store.repository().objects) as git:
            for name, commit in trial.entries:
                (fork.patches_dir / name).parent.mkdir(parents=True, exist_ok=True)
                (fork.patches_dir / name).write_bytes(mail.render(git, commits.read(git, commit)))
        quilt.series_file(fork).write_bytes(quilt.relist(fork, [entry.name for entry in trial.entries]))
        apply.apply(fork, force=True)


@contextlib.contextmanager
def sandbox(original: Fork) -> Iterator[Sandbox]:
    fork = Fork(original.state_dir / "bisect", original.name, original.upstream)
    with storage.locked(fork.root, "this fork's bisection"):
        _clear(fork)
        try:
            fork.profiles_dir.mkdir(parents=True)
            own = {*_own(fork), fork.builds_dir, fork.results_dir, fork.root / ".git"}
            for path in (*original.root.iterdir(), *original.profiles_dir.glob("*")):
                link = fork.root / path.relative_to(original.root)
                if link not in own and not link.exists():
                    link.symlink_to(path)
            yield Sandbox(original, fork)
        finally:
            _clear(fork)
            if fork.root.exists():
                log.info("What the command wrote is in %s", fork.root)


def _own(fork: Fork) -> tuple[Path, ...]:
    return fork.file, fork.patches_dir, fork.checkout, fork.profiles_dir, fork.state_dir


def _clear(fork: Fork) -> None:
    """Remove all but what the command left, such as results."""
    for path in list(fork.root.glob("*")):
        if path.is_symlink() or path == fork.file:
            path.unlink()
        elif path in _own(fork):
            shutil.rmtree(path)
    with contextlib.suppress(OSError):
        fork.root.rmdir()
