"""Tries a release as its users would: the everyday tools, `-hf` over HTTPS, a chat in a browser, and the image.

A release takes too long to compile for the test suite, so the release workflow runs this. It needs Playwright,
Chromium or Chrome, and openssl; and for an image beside the archive, skopeo, umoci and unshare. It uses only loopback.
"""

import argparse
import contextlib
import http.server
import json
import os
import shutil
import ssl
import sys
import tempfile
import threading
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from forkctl import process, storage
from forkctl.measure import child
from forkctl.measure.drivers import _client
from forkctl.models import catalog
from forkctl.release import naming, verify

TOOLS = "cli completion server bench batched-bench perplexity quantize imatrix gguf-split tokenize mtmd-cli"
SMALL = ["-c", "4096", "-t", "1", "-n", "24", "--temp", "0"]
LOCAL = ["--host", "127.0.0.1", "--port", "0"]


def require(holds, what):
    print(f"{'ok' if holds else 'FAILED'}: {what}", flush=True)
    if not holds:
        sys.exit(1)


@contextlib.contextmanager
def serving(command, env, scratch):
    with (
        child.start([*map(str, command), *LOCAL, *SMALL], env, scratch / "log", timeout=600) as server,
        _client.connect(server) as client,
    ):
        yield client, f"http://127.0.0.1:{server.wait_for(_client.LISTENING)[1]}"


@contextlib.contextmanager
def hub(model, scratch):
    """As much of Hugging Face as `-hf` asks for, with a certificate of its own. Yields its URL and that file."""
    key, certificate, commit = scratch / "key.pem", scratch / "certificate.pem", "1" * 40
    subject = ["-subj", "/CN=127.0.0.1", "-addext", "subjectAltName=IP:127.0.0.1"]
    process.run(["openssl", "req", "-x509", "-nodes", *subject, "-keyout", key, "-out", certificate])
    content, name = model.read_bytes(), "model-Q4_K_M.gguf"
    stored = {"oid": storage.sha256_of(model), "size": len(content)}
    answers = {
        "/api/models/a/b/refs": json.dumps({"branches": [{"name": "main", "targetCommit": commit}]}).encode(),
        f"/api/models/a/b/tree/{commit}": json.dumps(
            [{"type": "file", "path": name, "lfs": stored}]
        ).encode(),
        f"/a/b/resolve/{commit}/{name}": content,
    }

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            body = answers.get(self.path.partition("?")[0], b"")
            self.send_response(200 if body else 404)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"https://127.0.0.1:{server.server_port}/", certificate
        server.shutdown()


def check_tools(unpacked, model):
    build, env = unpacked.build, unpacked.environment
    programs = {name: build.program(f"llama-{name}") for name in TOOLS.split()}
    for name in ("cli", "server", "perplexity"):
        said = process.run([programs[name], "--version"], env=env).output
        require(build.record.version in said, f"llama-{name} --version gives {build.record.version}")
    said = process.run(
        [programs["cli"], "-m", model, "-p", "Hi", "--single-turn", *SMALL], env=env, timeout=600
    )
    require("t/s" in said.output, "llama-cli answers")


def check_download(server, env, model, scratch, root=None):
    with hub(model, scratch) as (url, certificate):
        env = env | {"MODEL_ENDPOINT": url, "LLAMA_CACHE": "/tmp/models" if root else str(scratch / "models")}
        refused = process.run([*server, "-hf", "a/b", *LOCAL], env=env, check=False, timeout=600)
        require(refused.returncode != 0 and "SSL" in refused.output, "-hf refuses an unknown certificate")
        if root:
            shutil.copy(certificate, root / "tmp")
        env["SSL_CERT_FILE"] = f"/tmp/{certificate.name}" if root else str(certificate)
        with serving([*server, "-hf", "a/b"], env, scratch) as (client, _):
            answer = client.post("/completion", {"prompt": "Once", "n_predict": 8, "ignore_eos": True})
            require(
                answer["timings"]["predicted_n"] == 8, "-hf downloads over HTTPS, and the model generates"
            )


def check_chat(unpacked, model, scratch, picture):
    browser = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    require(browser, "chromium or google-chrome is on the PATH")
    command = [unpacked.build.program("llama-server"), "-m", model]
    with serving(command, unpacked.environment, scratch) as (_, url), sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser).new_page()
        page.set_default_timeout(120_000)
        errors = []
        page.on("pageerror", errors.append)
        page.goto(url)
        box = page.get_by_role("textbox").first
        box.fill("What is the capital of France?")
        with page.expect_response("**/chat/completions") as asked:
            box.press("Enter")
        events = [json.loads(line[6:]) for line in asked.value.text().splitlines() if line[:7] == "data: {"]
        reply = "".join(choice["delta"].get("content") or "" for e in events for choice in e["choices"])
        word = max("".join(c if c.isascii() and c.isalpha() else " " for c in reply).split(), key=len)
        expect(page.get_by_label("Assistant message")).to_contain_text(word, timeout=120_000)
        if picture:
            page.screenshot(path=picture)
        require(not errors, f"the web UI shows the reply {reply!r}, and its script errors are {errors}")


def check_image(image, model, scratch):
    config = json.loads(process.run(["skopeo", "inspect", "--config", f"oci-archive:{image}"]).text)["config"]
    process.run(["skopeo", "--insecure-policy", "copy", f"oci-archive:{image}", f"oci:{scratch}/layout:it"])
    process.run(["umoci", "unpack", "--rootless", f"--image={scratch}/layout:it", scratch / "bundle"])
    root = scratch / "bundle/rootfs"
    enter = [shutil.which("unshare"), *(["--map-root-user"] if os.geteuid() else [])]
    if process.run([*enter, "--root=/", "true"], check=False).returncode:
        print("not tried: the image unpacks, and this user may not change the root folder to run it")
        return
    print("In the unpacked image:")
    server = [*enter, f"--root={root}", f"--wd={config['WorkingDir']}", *config["Entrypoint"]]
    check_download(server, dict(item.split("=", 1) for item in config["Env"]), model, scratch, root)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path)
    parser.add_argument("--model", default="synth:tiny")
    parser.add_argument("--picture", type=Path, help="where to save a screenshot of the chat")
    args = parser.parse_args()
    model = catalog.obtain(args.model, None).path
    with verify.verified(args.archive) as unpacked, tempfile.TemporaryDirectory() as folder:
        check_tools(unpacked, model)
        check_download([unpacked.build.program("llama-server")], unpacked.environment, model, Path(folder))
        check_chat(unpacked, model, Path(folder), args.picture)
        image = args.archive.with_name(args.archive.name.removesuffix(".tar.gz") + naming.IMAGE)
        if image.exists():
            check_image(image, model, Path(folder))


if __name__ == "__main__":
    main()
