"""Random histories, written in each form, against git and GNU patch. TEST_SEEDS=500 tries more of them."""

import os
import random
import re
import shutil
import subprocess

import pytest

from forkctl.series.git import scratch
from forkctl.series.patches import mail
from forkctl.series.patches.diffs import PatchError
from forkctl.series.patches.patching import Change
from tests.series.world import git

SEEDS = range(3, 3 + int(os.environ.get("TEST_SEEDS", 3)))
NAMES = ["a.c", "CMakeLists.txt", "two words.h", "größe.c", 'q"uote', "x-y.c"]
FOLDERS = ["", "src/", "src/", "src/deep/", "tools/"]
LINES = ["}\n", "}\n", "\n", "\n", "x++;\n", "-- \n", "- item\n", "++ b\n", "\tend \n", "@@ -1 +1 @@\n"]

pytestmark = pytest.mark.skipif(not shutil.which("patch"), reason="needs GNU patch")


class History:
    """A repository whose files repeat themselves, so that a hunk often fits in several places."""

    def __init__(self, folder, seed, *, text_only=False):
        self.folder, self.repo = folder, folder / "repo"
        self.random, self.text_only = random.Random(seed), text_only
        git(folder, "init", "-q", "--template=", "repo")
        for place in ("src/", "tools/", "", "src/"):
            self.write(self.new_path(place), self.lines(40))
        self.base = self.commit()

    def lines(self, count):
        block = [self.random.choice([*LINES, f"{self.random.random()}\n"]) for _ in range(9)]
        return [
            block[i % 9] if self.random.random() < 0.93 else f"{self.random.random()}\n" for i in range(count)
        ]

    def new_path(self, place=None):
        place = self.random.choice(FOLDERS) if place is None else place
        path = self.repo / f"{place}{self.random.randrange(999)}{self.random.choice(NAMES)}"
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def write(self, path, lines):
        path.write_text("".join(lines) + self.random.choice(["", "", "", "", "no line break"]))

    def texts(self):
        paths = (p for p in self.repo.rglob("*") if ".git" not in p.parts and not p.is_symlink())
        return sorted(p for p in paths if p.is_file() and b"\0" not in p.read_bytes())

    def edit(self, path):
        lines = re.findall(r".*\n", path.read_text())
        for _ in range(self.random.randint(1, 3)):
            at = self.random.choice([0, len(lines), *(self.random.randint(0, len(lines)) for _ in range(6))])
            lines[at : at + self.random.randint(0, 2)] = self.lines(self.random.randint(0, 3))
        self.write(path, lines or ["last\n"])

    def change(self):
        kinds = ["edit"] * 4 + ["create", "delete", "rename", "rename and edit", "copy"]
        kind = self.random.choice(kinds + ([] if self.text_only else ["mode", "link", "binary", "empty"]))
        path = self.random.choice(self.texts())
        if kind == "create" or len(self.texts()) < 3:
            self.write(self.new_path(), self.lines(9))
        elif kind == "delete":
            path.unlink()
        elif kind.startswith("rename"):
            path = path.rename(self.new_path())
        elif kind == "copy":
            shutil.copy(path, self.new_path())
        elif kind == "mode":
            path.chmod(path.stat().st_mode ^ 0o111)
        elif kind == "link":
            path.unlink()
            path.symlink_to("elsewhere")
        elif kind == "binary":
            path.write_bytes(b"\0" + self.random.randbytes(50))
        elif kind == "empty":
            self.new_path().touch()
        if kind.endswith("edit") and path.exists():
            self.edit(path)

    def commit(self):
        git(self.repo, "add", "--all")
        git(self.repo, "commit", "-q", "--allow-empty", "-m", "A change\n\n- with\n- a list")
        return git(self.repo, "rev-parse", "HEAD")

    def grow(self, commits):
        for _ in range(commits):
            self.write(self.new_path("src/"), self.lines(2))
            for _ in range(self.random.randint(2, 5)):
                self.change()
            head = self.commit()
        return head

    def output(self, *command, cwd=None):
        return subprocess.run(command, cwd=cwd or self.repo, capture_output=True).stdout

    def folders(self, old, new):
        for name, commit in (("old", old), ("new", new)):
            git(self.repo, "worktree", "add", "-q", "--detach", self.folder / name, commit)
            (self.folder / name / ".git").unlink()

    def diff(self, context):
        return self.output("diff", "-rN", f"-U{context}", "old", "new", cwd=self.folder)

    def ours(self, onto, content, strip=None, reverse=False):
        """The tree, or why there is none."""
        with scratch(self.repo / ".git/objects") as repository:
            try:
                change = Change.of(repository, onto, mail.parse(content, "x"), strip, reverse)
                result = change.apply(repository, onto)
                self.met_twins = result.has_twins
                return result.tree
            except PatchError as error:
                self.met_twins = bool(re.search("fits (in several places|only in other code)", error.cause))
                assert 1 <= error.line <= content.count(b"\n") + 1
                return error

    def theirs(self, onto, content, *command):
        """The tree that a tool gives, or None."""
        git(self.repo, "reset", "-q", "--hard", onto)
        identity = {"GIT_COMMITTER_NAME": "T", "GIT_COMMITTER_EMAIL": "t@example.com"}
        result = subprocess.run(
            command, cwd=self.repo, input=content, capture_output=True, env=os.environ | identity
        )
        shutil.rmtree(self.repo / ".git/rebase-apply", ignore_errors=True)
        git(self.repo, "add", "--all")
        return None if result.returncode else git(self.repo, "write-tree")

    def tree(self, commit):
        return git(self.repo, "rev-parse", f"{commit}^{{tree}}")


AM = ("git", "am", "--whitespace=nowarn")
PATCH = ("patch", "-p1", "--force", "--no-backup-if-mismatch", "--reject-file=-")


@pytest.mark.parametrize("seed", SEEDS)
def test_every_form_that_git_writes_gives_the_tree_of_the_history(tmp_path, seed):
    history = History(tmp_path, seed)
    base, head = history.base, history.grow(3)
    mails = ("git", "format-patch", "--stdout", f"{base}..{head}")
    diff = ("git", "diff", "--binary", base, head)
    log = ("git", "log", "--reverse", "-p", "--binary", f"{base}..{head}")
    deep = ("--src-prefix=a/x/y/", "--dst-prefix=b/x/y/")
    forms = {
        (*mails,): None,
        (*mails, "-U1", "--no-stat", "--no-signature", "-B", "-M", "-C", "-C"): None,
        (*mails, "-U0", "--zero-commit", "--cover-letter"): None,
        (*mails, "--no-prefix", "--attach"): None,
        (*mails, *deep): 3,
        (*diff, "-U0", "-C", "-C"): None,
        (*diff, "--no-prefix", "--no-renames"): None,
        (*diff, "--src-prefix=a/vendor/llama.cpp/", "--dst-prefix=b/vendor/llama.cpp/"): 3,
        (*log, "--stat"): None,
        (*log, "--format=", "--no-renames"): None,
    }
    contents = {command: history.output(*command) for command in forms}
    expected = history.tree(head)
    assert history.theirs(base, contents[mails], *AM) == expected
    for command, content in contents.items():
        ours = history.ours(base, content, forms[command])
        if "-B" in command and isinstance(ours, PatchError):  # it can write a copy onto a file that exists
            assert history.theirs(base, content, *AM) != expected
        else:
            assert ours == expected, command
    assert history.ours(base, contents[mails].replace(b"\n", b"\r\n")) == expected
    assert history.ours(head, contents[mails], reverse=True) == history.tree(base)


@pytest.mark.parametrize("seed", SEEDS)
def test_every_form_that_diff_writes_gives_the_tree_of_the_history(tmp_path, seed):
    history = History(tmp_path, seed, text_only=True)
    base, head = history.base, history.grow(2)
    history.folders(base, head)
    for context in (3, 1, 0):
        content = history.diff(context)
        assert history.ours(base, content) == history.tree(head), context
        assert history.ours(head, content, reverse=True) == history.tree(base), context
    assert history.theirs(base, history.diff(3), *PATCH) == history.tree(head)


@pytest.mark.parametrize("seed", SEEDS)
def test_on_other_code_the_tree_is_that_of_the_patchs_own_tool_or_none(tmp_path, seed):
    history = History(tmp_path, seed, text_only=True)
    base = history.base
    for _ in range(2):
        history.edit(history.texts()[0])
        head = history.commit()
    history.folders(base, head)
    for _ in range(2):
        git(history.repo, "reset", "-q", "--hard", base)
        history.edit(history.texts()[0])
        moved = history.commit()
        for context in (3, 2, 1, 0):
            mails = history.output("git", "format-patch", "--stdout", f"-U{context}", f"{base}..{head}")
            for content, tool in ((mails, AM), (history.diff(context), PATCH)):
                if not content or history.tree(moved) == history.tree(base):
                    continue
                ours = history.ours(moved, content)
                if history.met_twins:  # where the tool guesses; test_twins.py knows what is right
                    continue
                theirs = history.theirs(moved, content, *tool)
                if not isinstance(ours, PatchError):
                    # GNU patch gives up on a few hunks that fit in exactly one place.
                    assert ours == theirs or (tool is PATCH and not theirs), (tool, context)
                elif context:
                    assert not history.theirs(moved, content, *tool, *(["--fuzz=0"] if tool is PATCH else []))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_wrong_count_never_costs_a_line(tmp_path, seed):
    history = History(tmp_path, seed, text_only=True)
    base, head = history.base, history.grow(2)
    history.folders(base, head)
    for content in (history.output("git", "format-patch", "--stdout", f"{base}..{head}"), history.diff(3)):
        headers = list(re.finditer(rb"(?m)^@@ -(\d+),(\d+) \+(\d+),(\d+) @@", content))
        for header in history.random.choices(headers, k=12):
            both, one = history.random.choice([-4, -3, -2, -1, 0, 1, 2]), history.random.choice([-1, 0, 0, 1])
            counts = max(0, int(header[2]) + both), max(0, int(header[4]) + both + one)
            line = b"@@ -%s,%d +%s,%d @@" % (header[1], counts[0], header[3], counts[1])
            ours = history.ours(base, content[: header.start()] + line + content[header.end() :])
            assert isinstance(ours, PatchError) or ours == history.tree(head), (header[0], line)
