"""For a pull request."""

from forkctl.report.page import Page
from forkctl.report.writers import markdown


def render(page: Page) -> str:
    blocks = page.answer() + page.results() + page.method() + page.recommendation()
    return markdown.write(blocks) + "\n" + markdown.folded("How to repeat", page.how_to_repeat())
