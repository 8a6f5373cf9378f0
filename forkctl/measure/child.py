"""One measured process: its log, its limits, and the cause when it fails."""

import contextlib
import re
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from forkctl import process
from forkctl.builds import strangers
from forkctl.builds.binaries import Build
from forkctl.errors import CommandError, ForkctlError
from forkctl.measure import privacy
from forkctl.text import printable

MAX_LOG_BYTES = 32 << 20
MALFORMED = (LookupError, TypeError, AttributeError, ValueError, ArithmeticError, RecursionError)
"""What reading an answer raises if it has another shape than it should."""
_MAX_MESSAGE = 1000

_COLOURS = re.compile(r"\x1b\[[\d;]*m")

# In the order of how well they name a cause.
_CAUSES = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"this lean CUDA build.*",
        r".*(out of memory|failed to allocate|bad_alloc).*",
        r".*(GGML_ASSERT|CUDA error|what\(\):|error while (loading shared|handling)|^\w+Error: ).*",
        r".*\b(error|invalid)\b.*",
        r".*\bfailed\b.*",
    )
]


class CellError(ForkctlError):
    """This measurement failed; the run goes on."""

    def __init__(self, message: str, fix: str | None = None) -> None:
        """The message is stored and shown, and may quote whatever a child said."""
        super().__init__(printable(message[:_MAX_MESSAGE]), fix)


class Cancelled(Exception):
    """The run is stopping, so this measurement neither succeeded nor failed."""


class Child:
    def __init__(self, popen: "subprocess.Popen[bytes]", timeout: float, cancel: threading.Event) -> None:
        self.pid = popen.pid
        self._popen = popen
        self._timeout = timeout
        self.started = time.monotonic()
        self._deadline = self.started + timeout
        self._cancel = cancel
        self._chunks: list[bytes] = []
        self._news = threading.Event()
        self._done = threading.Event()
        self.stopped_for: str | None = None
        self._peak_bytes = 0
        self._private_from: int | None = None
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        threading.Thread(target=self._watch, daemon=True).start()

    @property
    def log(self) -> str:
        """Standard output and error so far."""
        return b"".join(self._chunks).decode(errors="replace")

    def keep_private(self) -> None:
        """From here on it is sent a user's own prompts."""
        self._private_from = self.log.rfind("\n") + 1

    @property
    def public_log(self) -> str:
        log, start = self.log, self._private_from
        if start is None:
            return log
        return f"{log[:start]}[Lines that could quote a prompt are left out.]\n{privacy.harmless_lines(log[start:])}"

    @property
    def time_left(self) -> float:
        return min(max(0.1, self._deadline - time.monotonic()), 1e6)  # a socket takes no longer timeout

    @property
    def peak_ram(self) -> float | None:
        """The most memory that it has had resident, mapped files included, in MiB. None if the system cannot say."""
        self._note_memory()
        return self._peak_bytes / (1 << 20) or None

    def _note_memory(self) -> None:
        """The kernel keeps the peak only while the process lives. What `wait` reports includes forkctl's own."""
        if self._popen.returncode is None:
            with contextlib.suppress(OSError):
                if found := re.search(rb"VmHWM:\s*(\d+) kB", Path(f"/proc/{self.pid}/status").read_bytes()):
                    self._peak_bytes = max(self._peak_bytes, int(found[1]) << 10)

    def wait_for(self, pattern: str) -> re.Match[str]:
        while True:
            ended = not self._reader.is_alive()
            if match := re.search(pattern, self.log):
                return match
            if ended or self.stopped_for:
                raise self.failure("it ended before it was ready")
            self._news.wait(0.1)
            self._news.clear()
            time.sleep(0.005)  # let a burst of lines arrive

    def wait(self) -> None:
        """For a program that ends by itself."""
        while True:
            self._note_memory()
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = self._popen.wait(0.05)
                break
        self._reader.join(2)
        if status != 0 or self.stopped_for:
            raise self.failure("it failed")

    def failure(self, symptom: str) -> CellError:
        """What went wrong with the process itself, if anything did, explains more than `symptom`."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._popen.wait(0.5)
            self._reader.join(2)
        if self.stopped_for:
            return CellError(self.stopped_for)
        status = self._popen.returncode
        if status is None:
            return CellError(symptom)
        tail = [line[:400] for line in _COLOURS.sub("", self.public_log[-100_000:]).splitlines()]
        cause = next((m[0] for pattern in _CAUSES for line in tail if (m := pattern.search(line))), "")
        cause = re.sub(r"^[\d.]+ [A-Z] ", "", cause).strip()  # the log's time and level
        if status == -signal.SIGKILL:
            return CellError("killed by SIGKILL, as the system does when memory runs out")
        ending = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
        return CellError(f"{ending}: {cause}" if cause else f"{ending}; {symptom}")

    def close(self, grace: float) -> None:
        self._done.set()
        self._popen.terminate()
        try:
            self._popen.wait(grace)
        except subprocess.TimeoutExpired:
            self._popen.kill()
        self._reader.join(0.5)

    def _read(self) -> None:
        size = 0
        with contextlib.suppress(OSError, ValueError):
            while chunk := self._popen.stdout.raw.read(1 << 16):  # type: ignore[union-attr]
                size += len(chunk)
                if size > MAX_LOG_BYTES:
                    self._stop(f"it wrote over {MAX_LOG_BYTES >> 20} MB of log")
                    break
                self._chunks.append(chunk)
                self._news.set()
        self._news.set()

    def _watch(self) -> None:
        while not self._done.wait(0.2):
            if self._cancel.is_set():
                self._stop("cancelled")
            elif time.monotonic() > self._deadline:
                self._stop(
                    f"it hung, or needs more than the time limit of {self._timeout:g} s (key `timeout`)"
                )

    def _stop(self, reason: str) -> None:
        self.stopped_for = self.stopped_for or reason
        self._popen.kill()


@contextlib.contextmanager
def start(
    command: Sequence[str],
    env: Mapping[str, str],
    log_file: Path,
    timeout: float,
    cancel: threading.Event | None = None,
    grace: float = 5.0,
    *,
    build: Build | None = None,
    read: Iterable[Path] = (),
) -> Iterator[Child]:
    """If `build` is a ref's, it can read only the files that the command names, and `read`."""
    cancel = cancel or threading.Event()
    with contextlib.ExitStack() as stack:
        try:
            popen = stack.enter_context(_spawn(command, env, build, read))
        except CommandError as error:
            raise CellError(error.output) from None
        child = Child(popen, timeout, cancel)
        try:
            yield child
        except CellError:
            # A signal for the whole job can reach the child first; that is no failure of the cell.
            if cancel.wait(0.2):
                raise Cancelled from None
            raise
        finally:
            child.close(grace)
            log_file.parent.mkdir(exist_ok=True)
            text = child.public_log.encode()
            log_file.write_bytes(
                text if len(text) < 2 << 20 else b"\n[cut]\n".join([text[: 1 << 20], text[-(1 << 20) :]])
            )


@contextlib.contextmanager
def _spawn(
    command: Sequence[str], env: Mapping[str, str], build: Build | None, read: Iterable[Path] = ()
) -> Iterator["subprocess.Popen[bytes]"]:
    """In an empty folder, since ggml loads back ends from the working directory."""
    with tempfile.TemporaryDirectory(prefix="forkctl-") as home:
        env, confine = {"HOME": home, **env}, None
        if build and build.foreign:
            env |= strangers.folders_in(Path(home))
            confine = build.confinement(command, env, read)
        with process.spawn(command, cwd=Path(home), env=env, before=confine) as popen:
            yield popen


def answer(command: Sequence[str], env: Mapping[str, str], timeout: float, build: Build | None = None) -> str:
    """What a program prints for a flag such as --help, whatever its status. Empty if it never ends."""
    try:
        with _spawn(command, env, build) as popen:
            child = Child(popen, timeout, threading.Event())
            try:
                with contextlib.suppress(CellError):
                    child.wait()
            finally:
                child.close(0)
    except CommandError:
        return ""
    return "" if child.stopped_for else child.log
