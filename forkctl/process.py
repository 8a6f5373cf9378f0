"""The one way to start a child: no shell, no terminal input, and never outliving forkctl."""

import contextlib
import logging
import os
import shlex
import signal
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from forkctl.errors import CommandError

log = logging.getLogger(__name__)

Command = Sequence[str | Path]

# The guard leads the child's process group and reads a pipe that only forkctl holds open. However forkctl
# ends, SIGKILL included, the pipe closes and the guard ends the group. TERM comes first because ninja keeps
# its compilers in groups of their own, and passes it on.
_GUARD = 'trap "" TERM HUP; read _; kill -s TERM 0; sleep 1; kill -s KILL 0'


@dataclass(frozen=True)
class Result:
    returncode: int
    stdout: bytes
    stderr: bytes

    @property
    def text(self) -> str:
        """Standard output, without the white space around it."""
        return self.stdout.decode(errors="replace").strip()

    @property
    def output(self) -> str:
        """Both streams, for messages."""
        return (self.stdout + self.stderr).decode(errors="replace")


@contextlib.contextmanager
def spawn(
    command: Command,
    *,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    stdin: int = subprocess.DEVNULL,
    stdout: int | IO[bytes] | None = subprocess.PIPE,
    stderr: int | IO[bytes] | None = subprocess.STDOUT,
    grace: float = 5.0,
    before: Callable[[], None] | None = None,
) -> Iterator["subprocess.Popen[bytes]"]:
    """Start a child. On leaving, it and its descendants get SIGTERM, and SIGKILL `grace` seconds later.

    The child calls `before` ahead of the command. That must take no lock and import nothing.
    """
    argv = [str(part) for part in command]
    log.debug("$ %s", shlex.join(argv))
    with subprocess.Popen(
        ["/bin/sh", "-c", _GUARD],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env={"PATH": os.defpath},
        process_group=0,
    ) as guard:
        try:
            child = subprocess.Popen(
                argv,
                cwd=cwd,
                env=env,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                process_group=guard.pid,
                preexec_fn=before,
            )
        except OSError as error:
            guard.kill()
            raise CommandError(argv, None, f"cannot start {argv[0]}: {error.strerror}") from error
        except subprocess.SubprocessError as error:
            guard.kill()
            raise CommandError(argv, None, f"cannot confine {argv[0]}") from error
        with child:
            try:
                yield child
            finally:
                _end_group(guard.pid, child, grace)


def _end_group(group: int, child: "subprocess.Popen[bytes]", grace: float) -> None:
    try:
        if child.poll() is None:
            os.killpg(group, signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(grace)
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signal.SIGKILL)
        child.kill()  # in case it left the group


def run(
    command: Command,
    *,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    input: bytes | None = None,
    timeout: float | None = None,
    check: bool = True,
    before: Callable[[], None] | None = None,
) -> Result:
    """Run a child to its end and capture its output. `env` replaces the environment."""
    argv = [str(part) for part in command]
    stdin = subprocess.DEVNULL if input is None else subprocess.PIPE
    with spawn(argv, cwd=cwd, env=env, stdin=stdin, stderr=subprocess.PIPE, before=before) as child:
        try:
            stdout, stderr = child.communicate(input, timeout)
        except subprocess.TimeoutExpired:
            raise CommandError(argv, None, f"stopped after {timeout:g} s") from None
    result = Result(child.returncode, stdout, stderr)
    if check and result.returncode != 0:
        raise CommandError(argv, result.returncode, result.output)
    return result
