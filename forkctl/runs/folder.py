"""The run folder: a manifest, and one atomically written file for each finished piece of work."""

import json
import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeVar

import pydantic

from forkctl import storage
from forkctl.errors import InputError
from forkctl.runs.quality import Divergence
from forkctl.runs.record import Manifest, Measurement, Output, Profile, Record

log = logging.getLogger(__name__)

MANIFEST = "manifest.json"
PROMPTS = "prompts.json"
_PROMPT_SETS = pydantic.TypeAdapter(dict[str, list[Any]])
RecordT = TypeVar("RecordT", bound=Record)


@dataclass(frozen=True)
class Run:
    """A run as it stood when it was read."""

    path: Path
    manifest: Manifest
    measurements: tuple[Measurement, ...]
    outputs: dict[str, Output]
    profiles: dict[str, Profile]
    divergences: dict[str, Divergence] = field(default_factory=dict)

    def changed(self, **manifest: object) -> Self:
        """The same measurements under another manifest. Nothing is stored."""
        return replace(self, manifest=self.manifest.model_copy(update=manifest))


@dataclass(frozen=True)
class RunFolder:
    path: Path
    manifest: Manifest

    @classmethod
    def create(cls, path: Path, manifest: Manifest) -> Self:
        refuse_occupied(path)
        path.mkdir(parents=True, exist_ok=True)
        storage.write_atomically(path / MANIFEST, manifest.model_dump_json(indent=2))
        return cls(path, manifest)

    @classmethod
    def open(cls, path: Path) -> Self:
        file = path / MANIFEST
        if not file.is_file():
            raise InputError(
                f"{path} is not a run: it has no {MANIFEST}.", "`forkctl status` lists this fork's runs."
            )
        return cls(path, read_stored(Manifest, file, "Restore it from a copy."))

    def changed(self, **manifest: object) -> Self:
        """Unlike `rewritten`, it leaves the stored manifest as it is."""
        return replace(self, manifest=self.manifest.model_copy(update=manifest))

    def rewritten(self, **manifest: object) -> Self:
        folder = self.changed(**manifest)
        storage.write_atomically(self.path / MANIFEST, folder.manifest.model_dump_json(indent=2))
        return folder

    def save(self, record: Measurement | Output | Profile | Divergence) -> None:
        name = f"{record.round:04}-{record.cell}" if isinstance(record, Measurement) else record.cell
        folder = self._folder_of(type(record))
        folder.mkdir(exist_ok=True)
        storage.write_atomically(folder / f"{name}.json", record.model_dump_json())

    def read(self) -> Run:
        return Run(
            self.path,
            self.manifest,
            tuple(self._read_all(Measurement)),
            {output.cell: output for output in self._read_all(Output)},
            {profile.cell: profile for profile in self._read_all(Profile)},
            {found.cell: found for found in self._read_all(Divergence)},
        )

    def copied_prompts(self) -> dict[str, list[Any]]:
        """Release 0.2.0 kept a copy of the prompts, by the name that `Settings.prompts` uses."""
        try:
            return _PROMPT_SETS.validate_json((self.path / PROMPTS).read_bytes())
        except (OSError, pydantic.ValidationError):
            return {}

    def count_measurements(self) -> int:
        return len(list(self._folder_of(Measurement).glob("[!.]*.json")))

    def _folder_of(self, kind: type[Record]) -> Path:
        return self.path / f"{kind.__name__.lower()}s"

    def _read_all(self, kind: type[RecordT]) -> list[RecordT]:
        records = []
        for file in sorted(self._folder_of(kind).glob("[!.]*.json")):
            try:
                records.append(kind.model_validate_json(file.read_bytes()))
            except pydantic.ValidationError:
                log.warning("%s is damaged and is left out; `forkctl run --resume` makes it again.", file)
        return records


def read_stored(kind: type[RecordT], file: Path, fix: str) -> RecordT:
    """For a record with a `format`. `fix` is what to do if the file is damaged."""
    try:
        content = json.loads(file.read_bytes())
        storage.check_format(content.get("format"), kind.model_fields["format"].default, file)
        return kind.model_validate(content)
    except (ValueError, AttributeError):
        raise InputError(f"{file} is damaged, or is not a run's.", fix) from None


def refuse_occupied(path: Path) -> None:
    """A new run never goes where it could overwrite or mix with something."""
    if path.exists() and (not path.is_dir() or any(path.glob("[!.]*"))):
        is_run = (path / MANIFEST).exists()
        raise InputError(
            f"{path} already holds {'a run' if is_run else 'other files'}.",
            "Choose another folder with -o" + (f", or go on with `--resume {path}`." if is_run else "."),
        )


def load_run(path: Path) -> Run:
    return RunFolder.open(path).read()
