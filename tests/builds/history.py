"""Commits and branches in a local repository that stands for upstream."""

import subprocess
from dataclasses import dataclass
from pathlib import Path


@dataclass
class History:
    path: Path

    def git(self, *words):
        identity = ["-c", "user.name=u", "-c", "user.email=u@example.org"]
        return subprocess.check_output(["git", *identity, *words], cwd=self.path, text=True).strip()

    def commit(self, files, subject="Change"):
        for name, content in files.items():
            (self.path / name).parent.mkdir(exist_ok=True)
            (self.path / name).write_text(content)
        self.git("add", ".")
        self.git("commit", "-qm", subject)
        return self.git("rev-parse", "HEAD")

    def branch(self, name, *changes, start="HEAD"):
        """Leaves the default branch checked out."""
        self.git("checkout", "-q", "--detach", start)
        head = [self.commit(files) for files in changes][-1]
        self.git("update-ref", f"refs/{name}" if name.startswith("pull/") else f"refs/heads/{name}", head)
        self.git("checkout", "-q", "-")
        return head

    def clone(self, path):
        self.git("clone", "-q", ".", path)
        return History(path)
