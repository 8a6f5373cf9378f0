"""For a terminal. It begins with the answer, and ends with the command to use."""

from forkctl.report.page import Page
from forkctl.report.writers import text


def render(page: Page) -> str:
    return text.write(page.answer() + page.results() + page.method() + page.recommendation())
