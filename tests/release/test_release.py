"""What `package` gives besides the archive, on a project that compiles in a second, checked with standard tools."""

import base64
import contextlib
import json
import os
import shutil
import subprocess
from dataclasses import replace

import pytest
import yaml
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator

from forkctl import storage
from forkctl.builds import archive, builder, web_ui
from forkctl.builds.recipe import Overrides
from forkctl.errors import ForkctlError, InputError
from forkctl.host import confinement
from forkctl.measure import child
from forkctl.release import naming, notes, package, previous, signing, verify
from forkctl.series.source import source_tree
from forkctl.series.upstream import store
from tests.builds.conftest import PATCH
from tests.conftest import ROOT

pytestmark = pytest.mark.slow


def sh(*words, **options):
    return subprocess.run(words, check=True, capture_output=True, text=True, **options).stdout


def git(folder, *words):
    return sh("git", "-c", "user.name=u", "-c", "user.email=u@example.org", *words, cwd=folder).strip()


def new_key(path, passphrase=""):
    if not shutil.which("ssh-keygen"):
        pytest.skip("signatures need ssh-keygen")
    sh("ssh-keygen", "-q", "-t", "ed25519", "-N", passphrase, "-f", path)
    return path, path.with_suffix(".pub")


def check(path, key=None):
    with verify.verified(path, key) as unpacked:
        return " ".join(unpacked.findings)


def new_file(name, subject, why="Because."):
    return f"Subject: {subject}\n\n{why}\n\n--- /dev/null\n+++ b/{name}\n@@ -0,0 +1 @@\n+{name}\n"


def set_series(fork, **patches):
    shutil.rmtree(fork.patches_dir)
    fork.patches_dir.mkdir()
    for name, text in patches.items():
        (fork.patches_dir / f"{name}.patch").write_text(text)
    (fork.patches_dir / "series").write_text("".join(f"{name}.patch\n" for name in patches))


def test_a_release_has_its_version_and_notes_since_the_last_tag(make_fork, forkctl, tmp_path):
    fork = make_fork(cpu="targets: all\ncmake: {GGML_NATIVE: off}")
    same, old_name = new_file("same", "Same"), new_file("moved", "Moved")
    set_series(fork, word=PATCH, same=same, old=old_name, gone=new_file("gone", "No longer needed"))
    git(fork.root, "init", "-q")
    git(fork.root, "add", ".")
    git(fork.root, "commit", "-qm", "first")
    git(fork.root, "tag", "v1.0")
    first = forkctl(
        "package", "cpu", "--version", "v1.0", "-o", tmp_path / "a", cwd=fork.root
    ).stdout.split()[0]
    assert "- **Same** (same.patch). Because." in next((tmp_path / "a").glob("*.md")).read_text()

    git(tmp_path / "upstream", "commit", "-qm", "Later", "--allow-empty")
    pin = git(tmp_path / "upstream", "rev-parse", "HEAD")
    fork.file.write_text(fork.file.read_text().replace(fork.upstream.commit, pin))
    fresh = new_file("fresh", "Use <b>GGML_X</b>", "It gains\n10%.\n\nDetail.")
    refreshed = same.replace("+1 @@", "+1,1 @@")
    set_series(fork, word=PATCH.replace('"fork"', '"newer"'), same=refreshed, new=old_name, fresh=fresh)
    git(fork.root, "add", "fork.yaml", "patches")
    git(fork.root, "commit", "-qm", "second")
    git(fork.root, "tag", "v1.1")
    path, _ = forkctl("package", "cpu", "--version", "v1.1", cwd=fork.root).stdout.split()

    name = f"llama-fork-v1.1-cpu-linux-{os.uname().machine}"
    assert path == f"dist/{name}.tar.gz"
    top = archive.unpacked(fork.root / path) / name
    manifest = json.loads((top / "manifest.json").read_text())
    assert manifest["release"] == "v1.1" and manifest["version"].endswith(".v1.1")
    assert sh(top / "bin/llama-cli").strip() == manifest["version"]
    text = (fork.root / f"dist/{name}.notes.md").read_text()
    for expected in (
        f"moves from `{fork.upstream.commit[:9]}` in v1.0 to `{pin[:9]}`",
        "### Added\n\n- **Use \\<b\\>GGML_X\\</b\\>** (fresh.patch). It gains 10%.\n\n",
        "### Changed\n\n- **word** (word.patch).\n\n",
        "### Renamed\n\n- old.patch is now new.patch\n\n",
        "### Removed\n\n- **No longer needed** (gone.patch). Because.\n\n",
        "Unchanged since v1.0: 1 of 4.",
        storage.sha256_of(fork.root / path),
    ):
        assert expected in text
    assert previous.find(None, first, None) == previous.find(fork, "v1.0", None)

    for words, message in [
        (["cpu", "--since", "v0.9"], "neither a file nor a commit"),
        (["cpu", "--version", "a/b"], "such as v1.2.0"),
        ([path, "--version", "v2"], "was not built as v2"),
    ]:
        assert message in forkctl("package", *words, cwd=fork.root, status=2).stderr


def test_the_notes_list_upstream_commits_that_are_at_hand(make_fork, tmp_path):
    fork = make_fork()
    record = builder.obtain(fork, "cpu").record
    git(tmp_path / "upstream", "commit", "-qm", "Faster *attention*", "--allow-empty")
    pin = git(tmp_path / "upstream", "rev-parse", "HEAD")
    record = record.model_copy(update={"upstream_commit": pin, "upstream_url": "https://github.com/a/b.git"})
    before, now = previous.Contents("v1", fork.upstream.commit, {}), previous.Contents("v2", pin, {})
    assert f"https://github.com/a/b/compare/{fork.upstream.commit}...{pin}" in notes.render(
        record, now, before, ""
    )
    store.repository().run("fetch", tmp_path / "upstream", "HEAD")
    assert f"- `{pin[:9]}` Faster \\*attention\\*\n" in notes.render(record, now, before, "")


def test_the_name_has_the_back_ends_that_the_build_has(make_fork):
    build = builder.obtain(make_fork(), "cpu")

    def name(profile, libraries, options=(), **toolchain):
        for file in build.bin_dir.glob("libggml*"):
            file.unlink()
        for library in libraries.split():
            (build.bin_dir / f"libggml-{library}.so.0").touch()
        changes = {"profile": profile, "release": "1", "options": dict.fromkeys(options, "ON")}
        record = build.record.model_copy(update=changes | {"toolchain": {"system": "linux", **toolchain}})
        return naming.archive_name(record, naming.backends(replace(build, record=record)))

    assert name("release-cpu", "base cpu-haswell rpc") == "llama-fork-1-release-cpu-linux"
    assert name("release-cpu", "base cpu vulkan") == "llama-fork-1-release-vulkan-linux"
    assert name("release", "base cuda vulkan", cuda="13.0.88") == "llama-fork-1-release-cuda13.0-vulkan-linux"
    assert name("cuda", "base cpu") == "llama-fork-1-cpu-linux"
    assert name("static", "", ["GGML_HIP"]) == "llama-fork-1-static-hip-linux"


def test_only_the_given_key_and_untouched_files_verify(make_fork, tmp_path):
    key, public = new_key(tmp_path / "key")
    other = new_key(tmp_path / "other")[1]
    build = builder.obtain(make_fork(), "cpu")
    path = package.package(build, tmp_path / "dist", package.Wanted(key=key))[0]
    fingerprint = sh("ssh-keygen", "-lf", public).split()[1]
    assert check(path, public).count(f"signed by the key {fingerprint}") == 3
    assert "signature was not checked" in check(path)
    (tmp_path / "signers").write_text(f"fork {public.read_text()}")
    with path.open("rb") as content:
        words = ["-Y", "verify", "-f", tmp_path / "signers", "-I", "fork", "-n", "file", "-s", f"{path}.sig"]
        sh("ssh-keygen", *words, stdin=content)

    saved = tmp_path / "saved"
    for text, encoding in [
        (public.read_text(), "utf-16"),
        (other.read_text() + public.read_text(), "utf-8-sig"),
    ]:
        saved.write_text(text, encoding=encoding, newline="\r\n")
        assert fingerprint in check(path, saved)
    for text, message in [
        (other.read_text(), "another key signed it"),
        (f"{other.read_text()}# {public.read_text()}", "another key signed it"),
        (key.read_text(), "is a private key"),
        (public.read_text()[:40], "cut short"),
        ("", "no OpenSSH public key"),
    ]:
        saved.write_text(text)
        with pytest.raises(ForkctlError, match=message):
            check(path, saved)

    companion = shutil.copy(path, path.with_name(path.name.replace(".tar.gz", "-cudart.tar.gz")))
    with pytest.raises(ForkctlError, match=r"cudart\.tar\.gz is not signed"):
        check(path, public)
    companion.unlink()
    signature = signing.signature_of(path).read_bytes()
    (build.bin_dir / "extra").touch()
    package.package(build, path.parent)  # every hash is right again, as a forger would make it
    with pytest.raises(ForkctlError, match="is not signed"):
        check(path, public)
    signing.signature_of(path).write_bytes(signature)
    with pytest.raises(ForkctlError, match="was altered, or another key"):
        check(path, public)


@pytest.mark.skipif(bool(confinement.obstacle()), reason="this system cannot confine")
def test_the_programs_of_an_archive_are_confined_unless_a_key_vouches_for_it(make_fork, tmp_path):
    key, public = new_key(tmp_path / "key")
    path = package.package(builder.obtain(make_fork(), "cpu"), tmp_path / "dist", package.Wanted(key=key))[0]
    for given, expected in ((None, "Permission denied"), (public, "PRIVATE KEY")):
        with verify.verified(path, given) as unpacked:
            assert expected in child.answer(["/bin/sh", "-c", f"cat {key}"], {}, 60, unpacked.build)


def test_an_unsigned_archive_is_not_run_where_it_cannot_be_confined(make_fork, tmp_path, monkeypatch):
    key, public = new_key(tmp_path / "key")
    path = package.package(builder.obtain(make_fork(), "cpu"), tmp_path / "dist", package.Wanted(key=key))[0]
    monkeypatch.setattr(confinement, "obstacle", lambda: "it has no Landlock")
    monkeypatch.delenv("FORKCTL_TRUST_REFS", raising=False)
    with pytest.raises(ForkctlError, match="cannot confine its programs"):
        check(path)
    assert "signed by" in check(path, public)
    monkeypatch.setenv("FORKCTL_TRUST_REFS", "1")
    assert "signature was not checked" in check(path)


def test_a_build_that_does_not_list_its_libraries_gets_no_sbom_without_them(make_fork, tmp_path):
    build = builder.obtain(make_fork(), "cpu")
    (build.bin_dir.parent / "components.json").unlink()
    with pytest.raises(ForkctlError, match="SBOM would lack them"):
        package.package(build, tmp_path / "dist")


@pytest.mark.parametrize("name", ["{}.oci.tar", "{}.notes.md", "forkctl_programs_cpu-1-py3-none-any.whl"])
def test_every_file_of_the_release_needs_its_signature_and_hash(make_fork, tmp_path, name):
    key, public = new_key(tmp_path / "key")
    path, checksums = package.package(
        builder.obtain(make_fork(), "cpu"), tmp_path / "dist", package.Wanted(key=key)
    )
    file = path.with_name(name.format(path.name.removesuffix(".tar.gz")))
    file.write_text("somebody else's")
    signing.signature_of(file).unlink(missing_ok=True)
    with pytest.raises(ForkctlError, match=f"{file.name} is not signed"):
        check(path, public)
    checksums.write_text(checksums.read_text() + f"{64 * '0'}  {file.name}\n")
    with pytest.raises(ForkctlError, match=f"{file.name} was altered"):
        check(path)


@pytest.mark.parametrize(
    ("line", "certified", "passes"),
    [
        ("me {key}", False, True),
        ('you,me namespaces="git,file",valid-after="20200101" {key}', False, True),
        ('me namespaces="git" {key}\nme {key}', False, True),
        ('me namespaces="git" {key}', False, False),
        ('me valid-before="20200101" {key}', False, False),
        ('me valid-after="21000101" {key}', False, False),
        ("me cert-authority {key}", False, False),
        ("m* cert-authority {authority}", True, True),
        ("you cert-authority {authority}", True, False),
    ],
)
def test_a_signer_is_allowed_just_when_openssh_allows_it(tmp_path, line, certified, passes):
    (key, public), (authority, its_public) = new_key(tmp_path / "key"), new_key(tmp_path / "authority")
    sh("ssh-keygen", "-s", authority, "-I", "id", "-n", "me", public)
    file, signers = tmp_path / "file", tmp_path / "signers"
    file.write_text("a release")
    signature = signing.sign(file, tmp_path / "key-cert.pub" if certified else key)
    signers.write_text(line.format(key=public.read_text(), authority=its_public.read_text()))
    words = ["ssh-keygen", "-Y", "verify", "-f", signers, "-I", "me", "-n", "file", "-s", signature]
    assert (subprocess.run(words, input=file.read_bytes(), capture_output=True).returncode == 0) == passes
    with contextlib.nullcontext() if passes else pytest.raises(ForkctlError, match="does not match"):
        signing.check(file, signing.allowed_signers(signers))


def test_a_key_that_cannot_sign_is_refused_before_the_build(make_fork, forkctl, tmp_path, monkeypatch):
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    fork = make_fork()
    locked = new_key(tmp_path / "key", "secret")[0]
    assert "ssh-add" in forkctl("package", "cpu", "--sign", locked, cwd=fork.root, status=2).stderr
    assert not fork.builds_dir.exists()


def test_an_image_repeats_and_runs_unpacked(make_fork, tmp_path):
    if not (shutil.which("umoci") and shutil.which("skopeo")):
        pytest.skip("images need umoci and skopeo")
    build = builder.obtain(make_fork(), "cpu", Overrides(release="v2.0+x"))
    _, path, _ = package.package(build, tmp_path / "dist", package.Wanted(image=True))
    assert (
        path.read_bytes()
        == package.package(build, tmp_path / "a: b", package.Wanted(image=True))[1].read_bytes()
    )
    sh("sha256sum", "-c", "SHA256SUMS", cwd=path.parent)
    config = json.loads(sh("skopeo", "inspect", "--config", f"oci-archive:{path}:v2.0-x"))["config"]
    assert config["Labels"]["org.opencontainers.image.version"] == "v2.0+x"
    sh("skopeo", "--insecure-policy", "copy", f"oci-archive:{path}", f"oci:{tmp_path}/layout:it")
    sh("umoci", "unpack", "--rootless", f"--image={tmp_path}/layout:it", tmp_path / "bundle")
    enter = [shutil.which("unshare"), *(["--map-root-user"] if os.geteuid() else [])]
    if subprocess.run([*enter, "--root=/", "true"]).returncode:
        pytest.skip("changing the root folder is not allowed here")
    environment = dict(item.split("=", 1) for item in config["Env"])
    assert sh(*enter, f"--root={tmp_path}/bundle/rootfs", *config["Entrypoint"], env=environment) == "fork\n"


def test_https_that_cannot_be_had_stops_the_build(make_fork):
    with pytest.raises(ForkctlError, match=r"asks for HTTPS.*\n.*libssl-dev"):
        builder.obtain(make_fork(), "cpu", Overrides(cmake={"LLAMA_OPENSSL": "ON"}))


def test_a_missing_program_comes_with_the_line_that_adds_it(make_fork, forkctl):
    fork = make_fork()
    advice = forkctl("exec", "cpu:stock", "--", "llama-cli", cwd=fork.root, status=2).stderr
    line = "targets: [llama-server, llama-cli]"
    assert f"`{line}` in builds/cpu.yaml" in " ".join(advice.split())
    (fork.profiles_dir / "cpu.yaml").write_text(line)
    assert (
        forkctl("exec", "cpu:stock", "--", "llama-cli", cwd=fork.root).stdout[:9] == fork.upstream.commit[:9]
    )
    for typed in ("llama-sever", "server"):
        with pytest.raises(InputError, match="Did you mean `llama-server`"):
            builder.obtain(fork, "cpu:stock").program(typed)


def test_the_web_ui_is_built_from_its_lock_file_once_and_is_in_the_sbom(make_fork, user_cache, tmp_path):
    fork = make_fork(ui="extends: cpu\nweb_ui: yes\n")
    with pytest.raises(InputError, match="web_ui: no"):
        builder.plan(fork, "ui")

    app, word = fork.checkout / "ui/apps/chat", tmp_path / "package"
    for folder in (app, word):
        folder.mkdir(parents=True)
    (word / "package.json").write_text('{"name": "@a/word", "version": "1.2.3", "license": "ISC"}')
    (word / "index.js").write_text(f"module.exports = {str(tmp_path)!r}")
    (word / "LICENSE").write_text("Keep this notice.")
    sh("tar", "czf", app / "word.tgz", "-C", tmp_path, "package")
    integrity = "sha256-" + base64.b64encode(bytes.fromhex(storage.sha256_of(app / "word.tgz"))).decode()
    (app / "build.js").write_text(
        "const fs = require('fs'), out = process.env.LLAMA_UI_OUT_DIR;"
        "fs.mkdirSync(out); fs.writeFileSync(out + '/index.html', require('@a/word'))"
    )
    project = {"name": "ui", "devDependencies": {"@a/word": "file:word.tgz"}}
    (app / "package.json").write_text(json.dumps(project | {"scripts": {"build": "node build.js"}}))

    def lock(integrity):
        entry = {"version": "1.2.3", "resolved": "file:word.tgz", "integrity": integrity, "license": "ISC"}
        packages = {"": project, "node_modules/@a/word": entry | {"dev": True}}
        (app / "package-lock.json").write_text(json.dumps({"lockfileVersion": 3, "packages": packages}))

    lock("sha256-" + base64.b64encode(bytes(32)).decode())
    with pytest.raises(ForkctlError, match=r"(?s)web UI did not build.*EINTEGRITY"):
        builder.obtain(fork, "ui")
    lock(integrity)
    build = builder.obtain(fork, "ui")
    assert (build.bin_dir / "index.html").read_text() == str(tmp_path)
    assert not (builder.obtain(fork, "cpu").bin_dir / "index.html").exists()
    assert "Keep this notice." in (build.bin_dir.parent / "licenses/web-ui-packages.txt").read_text()

    path = package.package(build, tmp_path / "dist", package.Wanted(force=True))[0]
    text = next(path.parent.glob("*.cdx.json")).read_text()
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(text) is None
    parts = {part["bom-ref"]: part for part in json.loads(text)["components"]}
    assert parts["pkg:npm/%40a/word@1.2.3"]["hashes"][0]["content"] == storage.sha256_of(app / "word.tgz")
    assert parts["llama.cpp"]["pedigree"]["patches"][0]["diff"]["url"] == "patches/word.patch"
    assert "libc.so.6" in parts

    # Another build of the same UI does not run npm again.
    built = web_ui.obtain(source_tree(fork), False).folder
    (built / "dist/index.html").write_text("from the cache")
    (fork.checkout / "extra.c").touch()
    assert (builder.obtain(fork, "ui").bin_dir / "index.html").read_text() == "from the cache"
    shutil.rmtree(built)


def test_the_workflow_publishes_what_verify_accepts(make_fork, tmp_path):
    """Its own scripts, run as GitHub runs them."""
    jobs = yaml.load((ROOT / ".github/workflows/release.yml").read_text(), yaml.BaseLoader)["jobs"]
    scripts = {step.get("name"): step.get("run") for job in jobs.values() for step in job["steps"]}
    key, public = new_key(tmp_path / "key")
    fork = make_fork(other="extends: cpu")
    for profile in ("cpu", "other"):
        package.package(builder.obtain(fork, profile, Overrides(release="v3")), tmp_path / "parts" / profile)
    env = os.environ | {"RELEASE_KEY": key.read_text().strip(), "RUNNER_TEMP": str(fork.root)}
    for name in ("Gather", "Sign"):
        sh("bash", "-eo", "pipefail", "-c", scripts[name], cwd=tmp_path, env=env)
    archives = list((tmp_path / "dist").glob("*.tar.gz"))
    assert [check(path, public).count("was signed by") for path in archives] == [4, 4]
    text = (tmp_path / "notes.md").read_text()
    assert (text.count("## Patches"), text.count("\n\n## Download llama-fork-v3-")) == (1, 2)
