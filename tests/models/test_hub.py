import hashlib
import http.server
import json
import threading
from pathlib import Path
from urllib.parse import unquote

import pytest

from forkctl.errors import InputError
from forkctl.models import catalog, hub, names
from forkctl.models.names import HubName

COMMIT = "1" * 40
SITE = "https://huggingface.co"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("me/it", {}),
        ("me/it:latest", {}),
        ("hf:me/it", {"prefers_safetensors": True}),
        ("me/it:Q5_K_M", {"tag": "Q5_K_M"}),
        ("hf:me/it:UD-Q4_K_XL", {"tag": "UD-Q4_K_XL"}),
        ("hf.co/me/it:Q8_0", {"tag": "Q8_0"}),
        ("hf.co/me/it:a.gguf", {"file": "a.gguf"}),
        ("hf:me/it/sub/a b%20.gguf", {"file": "sub/a b%20.gguf"}),
        ("hf://me/it/a.gguf", {"file": "a.gguf"}),
        ("hf://models/me/it@refs%2Fpr%2F3/a.gguf", {"file": "a.gguf", "revision": "refs/pr/3"}),
        (f"{SITE}/me/it/", {}),
        (f"{SITE}/me/it#usage", {}),
        (f"{SITE}/me/it/tree/main", {}),
        (f"{SITE}/me/it/tree/main/Q8_0", {"folder": "Q8_0"}),
        (f"{SITE}/me/it/blob/v2/sub/a%20b.gguf", {"file": "sub/a b.gguf", "revision": "v2"}),
        (f"{SITE}/me/it/resolve/main/a.gguf?download=true", {"file": "a.gguf"}),
        (f"{SITE}/me/it/resolve/refs/pr/3/a.gguf", {"file": "a.gguf", "revision": "refs/pr/3"}),
        (f"{SITE}/me/it?show_file_info=a.gguf", {"file": "a.gguf"}),
    ],
)
def test_spellings(name, expected, tmp_path):
    assert names.on_hub(name, tmp_path) and names.parse(name) == HubName("me/it", **expected)
    assert catalog.locate(name, tmp_path).header is None


@pytest.mark.parametrize(
    "name",
    [
        "https://example.org/me/it/a.gguf",
        f"{SITE}/me",
        f"{SITE}/datasets/me/it",
        f"{SITE}/me/it/blob/main/%2E%2E/a.gguf",
        f"{SITE}/me/it/blob/main/a%00.gguf",
        f"{SITE}/me/it?show_file_info=/a.gguf",
        "hf:me/it@../a.gguf",
        "hf:me/it:",
    ],
)
def test_what_names_no_model_is_refused(name):
    with pytest.raises(InputError, match="not a model on Hugging Face"):
        catalog.locate(name)


def test_a_path_is_not_taken_for_a_repository(tmp_path, small_gguf):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/blob").symlink_to(small_gguf)
    assert catalog.locate("models/blob", tmp_path).header
    for name in ("models/typo", "typo/a.gguf"):
        with pytest.raises(InputError, match="does not exist"):
            catalog.locate(name, tmp_path)
    assert names.on_hub("models/it:Q4_0", tmp_path)


FILES = ["mmproj-F16.gguf", "it-BF16.gguf", "it.f16.gguf", "it-IQ4_XS.gguf", "it-Q8_0.gguf", "README.md"]
PARTS = ["Q4_K_M/it-Q4_K_M-00002-of-00002.gguf", "Q4_K_M/it-Q4_K_M-00001-of-00002.gguf"]


@pytest.mark.parametrize(
    ("name", "files", "expected"),
    [
        ("me/it", FILES + PARTS, PARTS[1]),
        ("me/it", FILES, "it-Q8_0.gguf"),
        ("me/it", FILES[:2], "it-BF16.gguf"),
        ("me/it", FILES[:1], None),
        ("me/it:F16", FILES, "it.f16.gguf"),
        ("me/it:Q4_XS", FILES, None),
        ("me/it:Q4_K", PARTS, None),
        ("me/it", ["MTP/it-Q8_0-MTP.gguf", "it-Q8_0.gguf"], "it-Q8_0.gguf"),
        ("me/it:Q8_0", ["MTP/it-Q8_0-MTP.gguf", "MTP-it-Q8_0.gguf", "it-Q4_0.gguf"], None),
        ("me/it", ["it-Q8_0-MTP.gguf", "it-Q8_0.gguf", "MMPROJ-Q8_0.gguf"], "it-Q8_0.gguf"),
        ("me/it", ["it-MTP-Q8_0.gguf", "it-Q4_K_M-MTP.gguf"], "it-Q4_K_M-MTP.gguf"),
        (f"{SITE}/me/it/tree/main/big", [*PARTS, "big/it-Q6_K.gguf"], "big/it-Q6_K.gguf"),
    ],
)
def test_the_file_is_the_one_that_llama_cpp_takes(name, files, expected):
    assert names.parse(name).choose(files) == expected


def test_the_projector_is_the_nearest_and_in_f16():
    files = ["mmproj-BF16.gguf", "mmproj-F16.gguf", "big/mmproj-F32.gguf", "it-Q8_0.gguf"]
    assert names.projector_among(files, "Q4_0/it.gguf") == "mmproj-F16.gguf"
    assert names.projector_among(files, "big/it.gguf") == "big/mmproj-F32.gguf"
    assert names.projector_among(files[2:], "it-Q8_0.gguf") is None


def cached(cache, files):
    """Lays files out as the Hub's clients and llama.cpp do."""
    root = cache / "models--me--it"
    for folder in ("refs", "blobs", f"snapshots/{COMMIT}"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    (root / "refs/main").write_text(COMMIT)
    for name, content in files.items():
        blob = root / "blobs" / hashlib.sha256(content).hexdigest()
        blob.write_bytes(content)
        (root / "snapshots" / COMMIT / name).symlink_to(blob)
    return root / "snapshots" / COMMIT


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves `server.files` as any repository, with the headers that the Hub's client wants."""

    def log_message(self, *_):
        pass

    def do_HEAD(self):
        files = self.server.files
        self.server.requests.append(self.path)
        if self.path.startswith("/api/"):
            info = {"id": "me/it", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            body = json.dumps(info).encode()
        else:
            body = files.get(unquote(self.path).split("/", 5)[5])
        self.send_response(404 if body is None else 200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", json.dumps(hashlib.sha256(body or b"").hexdigest()))
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        return body or b""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture
def server(tmp_path, forkctl):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        server.files, server.requests = {}, []
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_DISABLE_TELEMETRY": "1"}
        env["HF_HUB_CACHE"] = str(tmp_path / "hub")
        server.env = env
        server.model = lambda name, status=0: forkctl("model", name, cwd=tmp_path, env=env, status=status)
        yield server
        server.shutdown()


@pytest.mark.slow
def test_a_gguf_is_fetched_once_with_all_its_parts(server, split_model):
    server.files = {f"Q8_0/{part.name}": part.read_bytes() for part in split_model} | {"a-F16.gguf": b""}
    server.files = {name.replace("/m-", "/m-Q8_0-"): content for name, content in server.files.items()}
    path = server.model("me/it").stdout.strip()
    assert [tensor.name for tensor in catalog.locate(path).header.tensors] == ["a", "b"]
    server.requests.clear()
    assert server.model("hf:me/it").stdout.strip() == path and not server.requests
    assert hub.find(names.parse("hf:me/it/Q8_0/m-Q8_0-00002-of-00002.gguf")) == Path(path)
    assert "has Q8_0/m-Q8_0-00001-of-00002.gguf, a-F16.gguf" in server.model("me/it:Q2_K", 2).stderr
    assert "Cannot fetch hf:me/it/absent.gguf" in server.model("hf:me/it/absent.gguf", 1).stderr


@pytest.mark.slow
def test_a_damaged_download_does_not_stay(server, small_gguf):
    server.files = {"it-Q8_0.gguf": small_gguf.read_bytes()[:-100]}
    assert "was deleted" in server.model("me/it", 1).stderr
    server.files = {"it-Q8_0.gguf": small_gguf.read_bytes()}
    assert Path(server.model("me/it").stdout.strip()).read_bytes() == small_gguf.read_bytes()


@pytest.mark.slow
def test_a_file_in_the_hubs_cache_is_not_copied(server, small_gguf, tmp_path):
    server.files = {name: small_gguf.read_bytes() for name in ("it-Q4_0.gguf", "it-Q8_0.gguf")}
    snapshot = cached(tmp_path / "hub", server.files)
    assert server.model("me/it:q4_0").stdout.strip() == str(snapshot / "it-Q4_0.gguf")
    assert not server.requests
    # Only the repository's list shows that it has no Q4_K_M.
    assert server.model("me/it").stdout.strip() == str(snapshot / "it-Q8_0.gguf")
    assert all(path.startswith("/api/") for path in server.requests)


def test_llama_cpps_own_cache_counts_if_it_has_every_part(split_model, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "llama"))
    first, second = ({part.name.replace("m-", "m-Q4_K_M-"): part.read_bytes()} for part in split_model)
    snapshot = cached(tmp_path / "llama", first)
    assert catalog.locate("me/it", tmp_path).header is None
    cached(tmp_path / "llama", second)
    assert catalog.obtain("me/it", None, tmp_path).path == snapshot / next(iter(first))
    assert catalog.locate("hf:me/it@other:Q4_K_M").header is None
