"""The manual's links, and the reader that `make test-manual` follows its pages with."""

import re

import pytest
from pages import PAGES, ROOT, follow
from typer.main import get_command

from shardwright.cli import app

PAGE = """
Save this as `say.py`:

```python
print("first"); print("3 apples and a pear")
```

```console
$ python say.py
{shown}
```

<!-- not run: it would fail -->
```sh
false
```

```python
{code}
```
"""


def test_a_true_page_is_followed(tmp_path):
    follow(PAGE.format(shown="first\n...\n12 apples ... pear", code="open('made', 'w').close()"), tmp_path)
    assert (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("shown", "code"),
    [("3 pears", ""), ("3 apples ...\nfirst", ""), ("", "exit(3)"), ("", "import warnings; warnings.warn('stray')")],
)
def test_a_false_page_fails(shown, code, tmp_path):
    with pytest.raises(AssertionError):
        follow(PAGE.format(shown=shown, code=code), tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    def anchors(file):
        headings = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    for path, anchor in re.findall(r"\]\((?!https:)([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_every_flag_is_in_the_manual():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    options = [option.opts for verb in get_command(app).commands.values() for option in verb.params]
    flags = [names for names in options if names[0].startswith("-")]
    assert flags and not [names for names in flags if not any(re.search(rf"{name}\b", text) for name in names)]


def test_the_architectures_examples_are_in_the_source():
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "architecture.md").read_text(), re.DOTALL)
    assert examples and all(part in source for example in examples for part in example.split("\n\n\n"))
