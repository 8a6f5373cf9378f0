"""For a terminal. It ends with the recommendation."""

from forkctl.report.page import Page
from forkctl.report.writers import text


def render(page: Page) -> str:
    return text.write(page.overview() + page.results() + page.recommendation())
