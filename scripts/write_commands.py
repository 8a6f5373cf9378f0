"""Writes docs/commands.md, or the file that is named, from the commands' own help."""

import sys
from pathlib import Path

import click

from forkctl.cli.main import cli

PAGE = Path(__file__).parent.parent / "docs" / "commands.md"
WIDTH = 110
INTRODUCTION = """\
# Commands

This page holds each command's `--help`. `python scripts/write_commands.py` writes it, so do not edit it by hand.

A command exits 0 if it succeeded, 1 if the work or a check failed, and 2 if its input was refused. For completion, put
`eval "$(_FORKCTL_COMPLETE=bash_source forkctl)"` in `~/.bashrc`; `zsh_source` and `fish_source` work likewise.
"""


def page() -> str:
    top = click.Context(cli, info_name="forkctl", terminal_width=WIDTH, **cli.context_settings)
    commands = {name: cli.get_command(top, name) for name in cli.list_commands(top)}
    rows = [
        f"| [`{name}`](#forkctl-{name}) | {command.get_short_help_str(WIDTH)} |"
        for name, command in commands.items()
    ]
    parts = [INTRODUCTION, "\n".join(["| Command | Does |", "|---|---|", *rows, ""])]
    parts.append(section("forkctl", top.get_help().partition("\n\nCommands:")[0]))
    for name, command in commands.items():
        parts.append(section(f"forkctl {name}", click.Context(command, top, name).get_help()))
    return "\n".join(parts)


def section(title: str, text: str) -> str:
    return f"## {title}\n\n```text\n{text}\n```\n"


if __name__ == "__main__":
    Path(sys.argv[1] if sys.argv[1:] else PAGE).write_text(page(), encoding="utf-8")
