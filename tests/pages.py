"""Follows a page of the manual as a reader would: from top to bottom, in an empty folder.

- A block after a paragraph that ends in "`name.py`:", or `.json` or `.txt`, is saved as that file.
- An `sh` block must succeed. In a `console` block each `$ ` line is run, and must print the lines under it, in order.
  There `...` stands for anything, and numbers and spacing may differ.
- The other `python` blocks are joined into one script, which runs last.
- `<!-- not run: REASON -->` before a block leaves it out.

Nothing may print a warning or a traceback.
"""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
STRAY = re.compile(r"Warning\b|WARNING|Traceback|^\[?(\[rank\d+\]:\[?)?[WE]\d{3,4} |^\[transformers\]", re.MULTILINE)
NUMBER = re.compile(r"[-+]?\d[\d,]*(?:\.\d+)?(?:e[-+]?\d+)?")


def blocks(text):
    """Each fenced block that is to be followed: the file that it is or `None`, its language and its text."""
    before = ""
    for token in MarkdownIt().parse(text):
        if token.type == "fence" and not before.startswith("<!-- not run: "):
            file = re.search(r"`([\w./-]+\.(?:py|json|txt))`:$", before)
            language = token.info.strip()
            yield file[1] if file and language != "console" else None, language, token.content
        if token.content:
            before = "" if token.type == "fence" else token.content.strip()


def follow(text, folder):
    (folder / "examples").symlink_to(ROOT / "examples")
    script = []
    for file, language, content in blocks(text):
        if file:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_text(content, encoding="utf-8")
        elif language == "python":
            script.append(content)
        elif language == "sh":
            run(content, folder, exits={0})
        elif language == "console":
            for part in re.split(r"^\$ ", content, flags=re.MULTILINE)[1:]:
                command, *shown = re.split(r"(?<!\\)\n", part)
                require_lines(shown, run(command, folder, exits={0, 1}))
    if script:
        (folder / "the_page.py").write_text("\n".join(script), encoding="utf-8")
        run("python the_page.py", folder, exits={0})


def run(command, folder, exits):
    environment = os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "COLUMNS": "120",
        "OMP_NUM_THREADS": "1",
        "XDG_CACHE_HOME": str(folder / ".cache"),
        "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface")),
        # torchrun's flags, so that pages can run side by side, on loopback.
        "PET_STANDALONE": "1",
        "PET_LOCAL_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    with subprocess.Popen(
        ["bash", "-euo", "pipefail", "-c", command],
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(timeout=900)[0]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
    assert process.returncode in exits and not STRAY.search(output), f"$ {command}\n{output}"
    return output


def require_lines(shown, output):
    printed = iter(map(outline, output.splitlines()))
    for line in filter(str.strip, shown):
        pattern = ".*".join(re.escape(outline(part)) for part in line.split("..."))
        if pattern != ".*":
            assert any(re.fullmatch(pattern, each) for each in printed), f"Not printed: {line}\n{output}"


def outline(line):
    """What stays the same from one machine to the next."""
    return re.sub(r"─+", "─", re.sub(r"\s", "", NUMBER.sub("0", line)))
