"""Writes docs/commands.md, or the file that is named, from the commands' own help."""

import sys
from collections import defaultdict
from pathlib import Path

import click

from forkctl.cli.main import cli

PAGE = Path(__file__).parent.parent / "docs" / "commands.md"
WIDTH = 110
LEAST_SHARERS = 3
INTRODUCTION = """\
# Commands

This page holds each command's `--help`, with the [options that commands share](#shared-options) listed once.
`python scripts/write_commands.py` writes it, so do not edit it by hand.

A command exits 0 if it succeeded, 1 if the work or a check failed, and 2 if its input was refused. For completion, put
`eval "$(_FORKCTL_COMPLETE=bash_source forkctl)"` in `~/.bashrc`; `zsh_source` and `fish_source` work likewise.
"""


def page() -> str:
    top = click.Context(cli, info_name="forkctl", terminal_width=WIDTH, **cli.context_settings)
    contexts = {name: click.Context(cli.get_command(top, name), top, name) for name in cli.list_commands(top)}
    rows = [
        f"| [`{name}`](#forkctl-{name}) | {context.command.get_short_help_str(WIDTH)} |"
        for name, context in contexts.items()
    ]
    takers = defaultdict(list)
    for name, context in contexts.items():
        for record in records(context):
            takers[record].append(name)
    shared = {record: names for record, names in takers.items() if len(names) >= LEAST_SHARERS}
    parts = [INTRODUCTION, "\n".join(["| Command | Does |", "|---|---|", *rows, ""])]
    parts.append(section("forkctl", top.get_help().partition("\n\nCommands:")[0]))
    parts.append(section("Shared options", shared_help(top, shared, len(contexts))))
    for name, context in contexts.items():
        text = section(f"forkctl {name}", own_help(context, shared))
        more = any(name in names and len(names) < len(contexts) for names in shared.values())
        parts.append(f"{text}\nIt also takes [shared options](#shared-options).\n" if more else text)
    return "\n".join(parts)


def records(context: click.Context) -> list[tuple[str, str]]:
    """Each option with its help."""
    options = (each for each in context.command.get_params(context) if isinstance(each, click.Option))
    return [record for option in options if (record := option.get_help_record(context))]


def shared_help(top: click.Context, shared: dict[tuple[str, str], list[str]], commands: int) -> str:
    by_takers = defaultdict(list)
    for record, names in shared.items():
        by_takers[", ".join(names) if len(names) < commands else "Every command"].append(record)
    formatter = top.make_formatter()
    for names, own in by_takers.items():
        with formatter.section(names):
            formatter.write_dl(own)
    return formatter.getvalue().rstrip()


def own_help(context: click.Context, shared: dict[tuple[str, str], list[str]]) -> str:
    formatter = context.make_formatter()
    context.command.format_usage(context, formatter)
    context.command.format_help_text(context, formatter)
    if own := [record for record in records(context) if record not in shared]:
        with formatter.section("Options"):
            formatter.write_dl(own)
    return formatter.getvalue().rstrip()


def section(title: str, text: str) -> str:
    return f"## {title}\n\n```text\n{text}\n```\n"


if __name__ == "__main__":
    Path(sys.argv[1] if sys.argv[1:] else PAGE).write_text(page(), encoding="utf-8")
