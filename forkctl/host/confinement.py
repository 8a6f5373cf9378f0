"""Limits a process, and all that it starts, to some files and sockets. It needs no privilege.

Landlock decides on files. It covers sockets only in part and only in recent kernels, so seccomp decides on those.
Both hold for the thread that asks for them, and cannot be undone.
"""

import ctypes
import errno
import functools
import os
import socket
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

Network = Literal["none", "listen", "any"]

_CAPABILITY_VERSION = 0x20080522
_CAP_DAC_OVERRIDE = 1 << 1
_TYPE_INTO_TERMINAL = (0x5412, 0x541C)  # TIOCSTI and TIOCLINUX
_SOCKET_KIND = 0xF  # the other bits of a socket's type are flags


@functools.cache
def obstacle() -> str | None:
    """Why this system cannot confine. Asking also loads the libraries, which a forked child must not do."""
    if sys.platform != "linux":
        return "it is not Linux"
    import landlockpy

    if not landlockpy.supported():
        return "its kernel has no Landlock, which came with Linux 5.13"
    try:
        import pyseccomp
    except (OSError, RuntimeError):
        return "it has no libseccomp"
    return None if pyseccomp.get_api() >= 4 else "its kernel or its libseccomp is too old for seccomp filters"


@dataclass(frozen=True)
class Rules:
    """A folder stands for all that is in it. A path that does not exist is skipped."""

    read: tuple[Path, ...]
    write: tuple[Path, ...]
    network: Network = "none"
    """With `listen` it can take TCP connections, and make none."""

    def enforce(self) -> None:
        """On the calling thread. Check `obstacle` first."""
        self._limit_files()
        _system_calls(self.network).load()
        _drop_capabilities()

    def call(self, function: Callable[[], object]) -> None:
        """In a thread of its own, so that no link which the function follows leads it to other files."""
        with ThreadPoolExecutor(1) as pool:
            pool.submit(self.enforce).result()
            pool.submit(function).result()

    def _limit_files(self) -> None:
        from landlockpy import AccessFS, AccessNet, Ruleset, Scope

        read = AccessFS.READ_FILE | AccessFS.READ_DIR | AccessFS.EXECUTE
        write = ~(AccessFS.MAKE_CHAR | AccessFS.MAKE_BLOCK)
        of_a_file = AccessFS.READ_FILE | AccessFS.EXECUTE | AccessFS.WRITE_FILE | AccessFS.TRUNCATE
        with Ruleset(handled_net=AccessNet.NONE, scoped=Scope.SIGNAL | Scope.ABSTRACT_UNIX_SOCKET) as ruleset:
            for paths, access in ((self.read, read), (self.write, write)):
                for path in filter(os.path.exists, paths):
                    ruleset.allow_path(
                        path, access if path.is_dir() else access & (of_a_file | AccessFS.IOCTL_DEV)
                    )
            ruleset.restrict()


def allow_naming_threads() -> Path:
    """CUDA does not start unless it can write its threads' names under this path. Call it in the process itself.

    The kernel may forget an entry of /proc that nobody has open, and a rule with it, so this one stays open.
    """
    threads = Path("/proc/self/task")
    os.set_inheritable(os.open(threads, os.O_PATH), True)
    return threads


def _system_calls(network: Network) -> Any:
    import pyseccomp
    from pyseccomp import EQ, GT, MASKED_EQ, Arg

    calls = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
    calls.set_attr(pyseccomp.Attr.CTL_SSB, 1)  # before Linux 5.16, a filter would slow the CPU's speculation

    def deny(name: str, *conditions: Arg, error: int = errno.EACCES) -> None:
        calls.add_rule(pyseccomp.ERRNO(error), name, *conditions)

    for name in ("io_uring_setup", "openat2", "keyctl", "add_key", "request_key"):
        deny(name, error=errno.ENOSYS)
    for request in _TYPE_INTO_TERMINAL:
        deny("ioctl", Arg(1, MASKED_EQ, 0xFFFFFFFF, request))
    # Before Linux 6.2, Landlock does not see a file being emptied unless it is opened for writing.
    deny("truncate")
    for name, flags in (("open", 1), ("openat", 2)):
        for mode in (os.O_RDONLY, os.O_ACCMODE):
            deny(name, Arg(flags, MASKED_EQ, os.O_ACCMODE | os.O_TRUNC, mode | os.O_TRUNC))
    if network == "any":
        deny("socket", Arg(0, MASKED_EQ, 0xFFFFFFFF, socket.AF_UNIX))
        deny("socketpair", Arg(1, MASKED_EQ, _SOCKET_KIND & ~1, socket.SOCK_DGRAM))
        return calls
    # CUDA listens on a Unix socket, and tries those of daemons that need not be there.
    deny("connect", error=errno.ECONNREFUSED)
    for name, flags in (("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3)):  # these can connect too
        deny(name, Arg(flags, MASKED_EQ, socket.MSG_FASTOPEN, socket.MSG_FASTOPEN))
    streams = {socket.AF_UNIX: {socket.SOCK_STREAM, socket.SOCK_SEQPACKET}}
    if network == "listen":
        streams |= {family: {socket.SOCK_STREAM} for family in (socket.AF_INET, socket.AF_INET6)}
    for name in ("socket", "socketpair"):
        for family in set(range(socket.AF_NETLINK)) - streams.keys():
            deny(name, Arg(0, EQ, family))
        for family, kinds in streams.items():
            for kind in set(range(_SOCKET_KIND + 1)) - kinds:
                deny(name, Arg(0, EQ, family), Arg(1, MASKED_EQ, _SOCKET_KIND, kind))
        deny(name, Arg(0, GT, socket.AF_NETLINK))
        deny(name, Arg(2, GT, socket.IPPROTO_TCP))
    # The web UI's tools ask for the list of this machine's addresses.
    deny("socket", Arg(0, EQ, socket.AF_NETLINK), Arg(2, GT, socket.NETLINK_ROUTE))
    return calls


def _drop_capabilities() -> None:
    """Root keeps only its way past the owners of files, which Landlock limits all the same."""
    libc = ctypes.CDLL(None, use_errno=True)
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
    failed = libc.capget(header, sets)
    if failed or libc.capset(header, (ctypes.c_uint32 * 6)(*(bits & _CAP_DAC_OVERRIDE for bits in sets[:2]))):
        raise OSError(ctypes.get_errno(), "cannot drop capabilities")
