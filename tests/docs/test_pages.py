"""What can be checked of every page without running it."""

import click
import pytest

from forkctl.cli.main import cli
from tests.docs.pages import PAGES, anchors, invocations, links
from tests.real import ROOT

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def own_links(page):
    for link in links(page):
        if "://" not in link:
            file, _, anchor = link.partition("#")
            yield (page.parent / file).resolve() if file else page, anchor


@each_page
def test_links_lead_somewhere(page):
    broken = [
        f"{file.name}#{anchor}"
        for file, anchor in own_links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_every_page_is_linked_from_another():
    linked = {file for page in PAGES for file, _ in own_links(page) if file != page}
    assert set(PAGES) - linked - {ROOT / "README.md"} == set()


def parse(words):
    """Raises if a command, an option or an argument is not forkctl's. Values are left unread: files are made up."""
    top = click.Context(cli)
    _, (name, *rest), _ = cli.make_parser(top).parse_args(words)
    if not (command := cli.get_command(top, name)):
        raise click.UsageError(f"no command {name}")
    if extra := command.make_parser(click.Context(command, top)).parse_args(rest)[1]:
        raise click.UsageError(f"{name} takes no {extra}")


@each_page
def test_examples_use_only_commands_and_options_that_exist(page):
    for words in invocations(page):
        parse(words)


@pytest.mark.parametrize("line", ["forkctl runn", "cd a && forkctl run --modle x", "forkctl status a#b # c"])
def test_a_wrong_example_would_be_found(line, tmp_path):
    (tmp_path / "a.md").write_text(f"1. Do this:\n\n   ```sh\n   {line}\n   ```\n")
    (words,) = invocations(tmp_path / "a.md")
    with pytest.raises(click.UsageError):
        parse(words)
