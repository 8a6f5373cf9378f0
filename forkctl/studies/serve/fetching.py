"""Makes llama.cpp's -hf work in a build that has no HTTPS, or no network: forkctl fetches the model instead."""

import itertools
import os
from collections.abc import Sequence

from forkctl.builds.binaries import Build
from forkctl.builds.profiles import is_on
from forkctl.fork import Fork
from forkctl.measure import arguments
from forkctl.models import hub, names
from forkctl.studies.serve import given
from forkctl.studies.serve.given import Given

_HTTPS = ("LLAMA_OPENSSL", "LLAMA_CURL", "LLAMA_BUILD_BORINGSSL", "LLAMA_BUILD_LIBRESSL")
_SEE_IMAGES = ("llama-server", "llama-cli", "llama-mtmd-cli")


def with_local_models(build: Build, program: str, args: Sequence[str], fork: Fork | None) -> Sequence[str]:
    user, record = Given(args), build.record
    can_fetch = not record or (not record.foreign and any(is_on(record.options.get(name)) for name in _HTTPS))
    repository, draft = user.last(given.REPOSITORY), user.last(given.DRAFT_REPOSITORY)
    if can_fetch or not (repository or draft):
        return args
    if token := user.last(given.HUB_TOKEN):
        os.environ["HF_TOKEN"] = token
    added = ["-md", str(hub.obtain(names.parse(draft), fork))] if draft else []
    if repository:
        file = user.last(given.HUB_FILE)
        model = names.parse(f"hf://{repository.partition(':')[0]}/{file}" if file else repository)
        path = hub.obtain(model, fork)
        added += ["-m", str(path)]
        if (
            program in _SEE_IMAGES
            and not user.has(given.ANY_PROJECTOR)
            and (found := hub.projector(model, path))
        ):
            added += ["--mmproj", str(found)]
        if program == "llama-server" and not user.has(given.ALIAS):
            added += ["--alias", repository]
    replaced = (*given.REPOSITORY, *given.DRAFT_REPOSITORY, *given.HUB_FILE, *given.HUB_TOKEN)
    for name in replaced:
        os.environ.pop(name, None)
    kept = [
        word for group in arguments.grouped(args) if not arguments.has(group[:1], replaced) for word in group
    ]
    return [*itertools.takewhile(lambda word: not arguments.is_flag(word), args), *kept, *added]
