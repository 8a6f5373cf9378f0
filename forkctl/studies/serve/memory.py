"""What `tune` and `doctor` have found for a model on this machine. `clean` leaves it."""

import hashlib
from pathlib import Path

import pydantic

from forkctl import storage
from forkctl.builds.binaries import Build
from forkctl.errors import InputError
from forkctl.host import gpu, resources

_SAMPLE_BYTES = 1 << 20


class Setting(pydantic.BaseModel, frozen=True):
    """Flags and variables that go together."""

    args: tuple[str, ...] = ()
    env: dict[str, str] = {}
    names: tuple[str, ...] = ()
    """Every flag and variable that sets one of the same things. If the user gives any, this is left out."""


class Known(pydantic.BaseModel, frozen=True):
    tuned: tuple[Setting, ...] = ()
    tuned_in: str | None = None
    """The search's folder."""
    drafts_decided: bool = False
    """Whether the search tried drafts."""
    cures: dict[str, dict[str, str]] = {}
    """By the flags that `doctor` examined, the switches without which it found the fork wrong or slower."""


def recall(model: Path, build: Build) -> Known:
    if not model.exists() or not (file := _file(model, build)).exists():
        return Known()
    try:
        return Known.model_validate_json(file.read_bytes())
    except ValueError:
        raise InputError(f"{file} is damaged.", "Delete it, and run `forkctl doctor MODEL` again.") from None


def remember(model: Path, build: Build, **news: object) -> None:
    file = _file(model, build)
    with storage.locked(file, "what is known of this model"):
        storage.write_atomically(file, recall(model, build).model_copy(update=news).model_dump_json(indent=2))


def _file(model: Path, build: Build) -> Path:
    """A model may move, and a fork be edited or upgraded. Other cards, or stock llama.cpp, start anew."""
    size = model.stat().st_size
    with model.open("rb") as stream:
        ends = stream.read(_SAMPLE_BYTES)
        stream.seek(max(0, size - _SAMPLE_BYTES))
        ends += stream.read()
    record, backend = build.record, build.backend
    code = (record.fork, bool(record.patches), record.foreign and record.id) if record else build.bin_dir
    cards = [device.name for device in gpu.devices()] if backend == "cuda" else []
    machine = (resources.cpu_name(), resources.usable_cpus(), backend, cards)
    name = storage.digest(size, hashlib.sha256(ends).hexdigest(), code, machine)
    return storage.cache_dir() / "known" / f"{name}.json"
