"""The manual as data: its pages, and their code, links and headings."""

import itertools
import re
import shlex

from markdown_it import MarkdownIt

from tests.real import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
_OPERATORS = ("&&", "||", "|", "&", ";", ">", ">>", "<", "(", ")")


def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page):
    """Each block of code, after its language."""
    return [(token.info, token.content) for token in _tokens(page) if token.type == "fence"]


def links(page):
    inline = (child for token in _tokens(page) for child in token.children or ())
    return [address for token in inline if (address := token.attrs.get("href") or token.attrs.get("src"))]


def anchors(page):
    """As GitHub makes them of the headings."""
    tokens = _tokens(page)
    titles = (tokens[i + 1].content for i, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def shell_lines(language, code):
    """What a reader would type of a block."""
    lines = code.replace("\\\n", " ").splitlines()
    if language == "console":
        return [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]
    return lines if language == "sh" else []


def invocations(page):
    """The words after `forkctl` in each of the page's commands, and in the examples of the help that it quotes."""
    for language, code in blocks(page):
        quoted = re.findall(r"^ {4}(forkctl .*)", code, re.MULTILINE) if language == "text" else []
        for line in [*shell_lines(language, code), *quoted]:
            lexer = shlex.shlex(line.partition(" # ")[0], posix=True, punctuation_chars=True)
            lexer.whitespace_split, lexer.commenters = True, ""  # the # of URL#REF starts no comment
            for _, (program, *words) in itertools.groupby(lexer, lambda word: word in _OPERATORS):
                if program == "forkctl":
                    yield words
