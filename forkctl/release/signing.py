"""Detached signatures by OpenSSH keys, which `ssh-keygen -Y verify` checks without forkctl."""

import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from forkctl import process, userfile
from forkctl.errors import ForkctlError, InputError

_NAMESPACE = ("-n", "file")
_PUBLIC_KEY = re.compile(r"(?<!\S)(?:sk-)?(?:ssh|ecdsa)-[\w@.-]+\s+AAAA[\w+/=]+", re.ASCII)
_MOST_BYTES = 1 << 20


def signature_of(file: Path) -> Path:
    return file.with_name(f"{file.name}.sig")


def require_usable(key: Path) -> None:
    """Signs an empty file, so that a bad key shows before the build."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "empty").touch()
        sign(Path(scratch, "empty"), key)


def sign(file: Path, key: Path) -> Path:
    signature_of(file).unlink(missing_ok=True)
    result = _keygen("-Y", "sign", *_NAMESPACE, "-f", key.absolute(), file.absolute())
    if result.returncode != 0:
        raise InputError(
            f"Cannot sign with {key}: {_cause(result)}",
            "Name a private key from `ssh-keygen -t ed25519`. If it has a passphrase, `ssh-add` it first.",
        )
    return signature_of(file)


def allowed_signers(file: Path) -> list[str]:
    """A .pub file, a list of keys or an allowed_signers file, as lines of the last, with the limits that they set."""
    with file.open("rb") as stream:
        text = userfile.decode(stream.read(_MOST_BYTES + 1))[0]
        if stream.tell() > _MOST_BYTES:
            raise InputError(f"{file} is over 1 MiB, so it is no public key.", "Name the .pub file.")
    if "PRIVATE KEY" in text:
        raise InputError(f"{file} is a private key.", "Name its public half, the .pub file.")
    lines = [line.strip() for line in text.splitlines() if not line.lstrip().startswith("#")]
    keys = [found for line in lines if (found := _PUBLIC_KEY.search(line))]
    if not keys:
        raise InputError(
            f"{file} holds no OpenSSH public key.", "Name the file with a line such as `ssh-ed25519 AAAA...`."
        )
    if any(_keygen("-l", "-f", "-", given=key[0].encode()).returncode != 0 for key in keys):
        raise InputError(f"A key in {file} is cut short or damaged.", "Copy it again, whole and on one line.")
    return [key.string if key.start() else f"release {key.string}" for key in keys]


def check(file: Path, allowed: Sequence[str]) -> str:
    """Returns the fingerprint of the key that signed it."""
    signature = signature_of(file)
    if not signature.is_file():
        raise ForkctlError(
            f"{file.name} is not signed: there is no {signature.name} beside it.", "Download that too."
        )
    with tempfile.TemporaryDirectory() as scratch:
        signers, plain = Path(scratch, "signers"), Path(scratch, "signature")
        with signature.open("rb") as stream:
            lines = userfile.decode(stream.read(_MOST_BYTES))[0].strip().splitlines()
        plain.write_text("".join(f"{line.strip()}\n" for line in lines), errors="replace")
        for line in allowed:
            signers.write_text(f"{line}\n", encoding="utf-8")
            for name in _keygen("-Y", "find-principals", "-f", signers, "-s", plain).text.splitlines():
                words = ["-Y", "verify", *_NAMESPACE, "-I", name, "-f", str(signers), "-s", str(plain)]
                with (
                    file.open("rb") as content,
                    process.spawn([_program(), *words], stdin=content.fileno()) as child,
                ):
                    output = child.communicate()[0].decode(errors="replace")
                if child.returncode == 0:
                    return next(word for word in output.split() if word.startswith("SHA256:"))
    raise ForkctlError(
        f"{file.name} does not match {signature.name} and the given key: it was altered, or another key signed it, "
        "or the key's line allows no such signature today.",
        "Do not use it. Check that the key is the publisher's, and download both files again.",
    )


def _program() -> str:
    if not (program := shutil.which("ssh-keygen")):
        raise ForkctlError(
            "Signatures need ssh-keygen.", "Install it, such as with `apt-get install openssh-client`."
        )
    return program


def _keygen(*words: str | Path, given: bytes | None = None) -> process.Result:
    # A child has no terminal, so a question about a passphrase would wait for ever.
    silent = {"SSH_ASKPASS_REQUIRE": "force", "SSH_ASKPASS": "false"}
    return process.run([_program(), *words], env=os.environ | silent, input=given, check=False)


def _cause(result: process.Result) -> str:
    lines = [line for line in result.output.splitlines() if line and not line.startswith(("@", "Signing"))]
    return " ".join(lines) or f"ssh-keygen exited with status {result.returncode}."
