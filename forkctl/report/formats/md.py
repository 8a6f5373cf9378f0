"""For a pull request."""

from forkctl.report.page import Page
from forkctl.report.writers import markdown


def render(page: Page) -> str:
    blocks = page.answer() + page.results() + page.method() + page.recommendation()
    repeat = markdown.write(page.how_to_repeat())
    return f"{markdown.write(blocks)}\n<details>\n<summary>How to repeat</summary>\n\n{repeat}\n</details>\n"
