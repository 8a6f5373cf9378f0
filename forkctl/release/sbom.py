"""A release's software bill of materials, in CycloneDX."""

import base64
import re
import uuid
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import quote

from cyclonedx.contrib.hash.factories import HashTypeFactory
from cyclonedx.contrib.license.factories import LicenseFactory
from cyclonedx.model import ExternalReference, ExternalReferenceType, Property, XsUri
from cyclonedx.model.bom import Bom, BomMetaData
from cyclonedx.model.component import (
    Commit,
    Component,
    ComponentType,
    Diff,
    Patch,
    PatchClassification,
    Pedigree,
)
from cyclonedx.output.json import JsonV1Dot6
from packageurl import PackageURL

from forkctl.builds import components
from forkctl.builds.binaries import BuildRecord

_hash = HashTypeFactory().from_hashlib_alg


def render(record: BuildRecord, folder: Path, hashes: Mapping[str, str], needed: Iterable[str]) -> str:
    """`hashes` are those of the archive's programs and patches, and `needed` the libraries that it lacks."""
    release = Component(
        type=ComponentType.APPLICATION,
        bom_ref="release",
        name=f"llama.cpp-{record.fork}",
        version=record.release or record.version,
        properties=[Property(name=f"forkctl:toolchain:{k}", value=v) for k, v in record.toolchain.items()],
        components=[
            Component(
                type=ComponentType.FILE,
                bom_ref=name,
                name=name,
                hashes=[_hash("sha256", sha256)],
            )
            for name, sha256 in hashes.items()
        ],
    )
    system = "Loaded from the user's system, and not in this archive."
    parts = [
        _llama_cpp(record),
        *(Component(bom_ref=name, name=name, description=system) for name in needed),
    ]
    parts += {str(part.bom_ref): part for part in map(_third_party, components.read(folder))}.values()
    bom = Bom(
        components=parts,
        serial_number=uuid.uuid5(uuid.NAMESPACE_OID, repr((record.id, sorted(hashes.items())))),
        metadata=BomMetaData(component=release, timestamp=datetime.fromtimestamp(record.upstream_time, UTC)),
    )
    bom.register_dependency(release, parts)
    return JsonV1Dot6(bom).output_as_string(indent=1) + "\n"


def _llama_cpp(record: BuildRecord) -> Component:
    hosted = re.fullmatch(r".*\bgithub\.com[/:]([\w.-]+)/([\w.-]+?)(?:\.git)?/?", record.upstream_url)
    patches = [
        Patch(type=PatchClassification.UNOFFICIAL, diff=Diff(url=_uri(f"patches/{name}")))
        for name in record.patches
    ]
    return Component(
        bom_ref="llama.cpp",
        name="llama.cpp",
        version=record.upstream_commit,
        purl=PackageURL("github", hosted[1], hosted[2], record.upstream_commit) if hosted else None,
        licenses=[LicenseFactory().make_from_string("MIT")],
        external_references=[
            ExternalReference(type=ExternalReferenceType.VCS, url=_uri(record.upstream_url))
        ],
        pedigree=Pedigree(commits=[Commit(uid=record.upstream_commit)], patches=patches),
    )


def _uri(text: str) -> XsUri:
    return XsUri(quote(text, safe="/:@"))


def _third_party(part: components.Component) -> Component:
    group, _, name = part.name.rpartition("/")
    purl = PackageURL(part.source, group or None, name, part.version)
    digests = re.findall(r"(sha(?:1|256|384|512))-(\S+)", part.integrity or "")
    return Component(
        bom_ref=purl.to_string(),
        group=group or None,
        name=name,
        version=part.version,
        purl=purl,
        description="In the web UI, or used to build it."
        if part.source == "npm"
        else "Vendored by llama.cpp.",
        licenses=[LicenseFactory().make_from_string(part.licence)] if part.licence else [],
        hashes=[_hash(kind, base64.b64decode(text).hex()) for kind, text in digests],
    )
