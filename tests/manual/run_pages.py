"""`make test-manual`: every command and all the code in the README and the manual."""

import pytest
from pages import PAGES, blocks, follow

RUNNABLE = [
    page
    for page in PAGES
    if any(language in ("sh", "console", "python") for _, language, _ in blocks(page.read_text(encoding="utf-8")))
]


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.stem)
def test_page_can_be_followed(page, tmp_path):
    follow(page.read_text(encoding="utf-8"), tmp_path)
