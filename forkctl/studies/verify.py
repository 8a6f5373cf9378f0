"""Whether a release archive is whole, and generates tokens with nothing in its environment."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import httpx

from forkctl.builds.binaries import BuildRecord
from forkctl.errors import ForkctlError
from forkctl.host import gpu
from forkctl.measure import child
from forkctl.measure.drivers import _client
from forkctl.measure.execute import lanes
from forkctl.models import catalog
from forkctl.release.verify import Unpacked, verified

_TOKENS = 32


def verify(archive: Path, key: Path | None, model: str) -> Iterator[str]:
    """Each finding, as soon as it is made."""
    with verified(archive, key) as unpacked:
        yield from unpacked.findings
        yield generate(unpacked, model)


def generate(unpacked: Unpacked, model_name: str) -> str:
    """Returns what was shown, in words."""
    build = unpacked.build
    devices = (
        sorted(gpu.devices(), key=lambda d: not d.runs(build.architectures))[:1]
        if build.backend == "cuda"
        else []
    )
    if build.backend == "cuda" and not devices and not build.libraries("libggml-cpu-*"):
        return "No tokens were generated: there is no NVIDIA GPU here, and this build cannot start without a driver."
    lane = lanes.Lane(tuple(devices))
    env = {name: value for name, value in lane.env.items() if value} | unpacked.environment
    model = catalog.obtain(model_name, None).path
    command = [str(build.program("llama-server")), "-m", str(model), "--host", "127.0.0.1", "--port", "0"]
    command += ["-c", "4096", *(["--device", "CUDA0", "-ngl", "999"] if devices else [])]
    try:
        with (
            tempfile.TemporaryDirectory() as logs,
            child.start(command, env, Path(logs, "log"), timeout=600, build=build) as server,
            _client.connect(server) as client,
        ):
            request = {"prompt": "Once upon a time", "n_predict": _TOKENS, "ignore_eos": True, "seed": 1}
            answer = client.post("/completion", request)
            if answer["timings"]["predicted_n"] != _TOKENS or not answer["content"]:
                raise child.CellError(f"it generated {answer['timings']['predicted_n']} of {_TOKENS} tokens")
            extras = _check_release(build.record, server, client) if build.record else ""
    except child.CellError as error:
        raise ForkctlError(f"The archive's llama-server failed with {model_name}: {error.message}") from None
    shown = f"llama-server generated {_TOKENS} tokens from {model_name} on {devices[0].name if devices else 'the CPU'}."
    if build.backend == "cuda" and not devices:
        shown += " There is no NVIDIA GPU here, so the CUDA code was not run."
    return shown + extras


def _check_release(record: BuildRecord, server: child.Child, client: _client.Client) -> str:
    shown = ""
    if record.release:
        if record.version not in (given := client.get("/props")["build_info"]):
            raise child.CellError(f"it gives its version as {given}, not {record.version}")
        shown += f" It gives its version as {record.version}."
    if record.web_ui:
        page = httpx.get(f"http://127.0.0.1:{server.wait_for(_client.LISTENING)[1]}/", trust_env=False)
        if not page.is_success or "<script" not in page.text:
            raise child.CellError(f"it does not serve the web UI (HTTP {page.status_code})")
        shown += " It serves the web UI."
    return shown
