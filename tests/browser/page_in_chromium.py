"""The page as headless Chromium lays it out. `make test-browser` runs this, and keeps the screenshots in build/."""

import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import pytest
from nets import ODD_NAMES
from toys import cluster, graph_of, layer, plan_of

from shardwright.pipeline.timeline import predicted_timeline
from shardwright.report.html_page import render_page

PROBE = """<iframe src="page.html" width="1140" height="900" onload="
  const page = this.contentDocument, root = page.documentElement;
  const labels = [...page.querySelectorAll('svg[aria-label=Schedule] .inside text')];
  document.title = encodeURIComponent(JSON.stringify({
    overflows: root.scrollWidth > root.clientWidth, elements: page.querySelectorAll('*').length,
    scripts: page.scripts.length, heading: page.querySelector('h1').innerText,
    requests: this.contentWindow.performance.getEntriesByType('resource').length,
    numbers: [...new Set(labels.map(label => label.textContent))],
    smallest: Math.min(...labels.map(label => label.getBoundingClientRect().height)),
  }))"></iframe>"""


def chromium(folder, *arguments):
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert program, "install Chromium"
    quiet = "disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
    flags = ["headless", *quiet.split(), "allow-file-access-from-files", *["no-sandbox"] * (os.geteuid() == 0)]
    command = [program, *(f"--{flag}" for flag in flags), f"--user-data-dir={folder / 'profile'}", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout


@pytest.mark.parametrize(("devices", "microbatches"), [(2, 4), (8, 64), (64, 2048)])
def test_the_page_stays_usable(tmp_path, devices, microbatches):
    graph = graph_of([layer(at, 5 + at % 3, size_bytes=20_000) for at in range(2 * devices)])
    plan = plan_of(graph, cluster(devices, 10**6), microbatches, split="contiguous")
    plan = replace(plan, model=replace(plan.model, name=ODD_NAMES[0]))
    (tmp_path / "page.html").write_text(render_page(plan, predicted_timeline(plan)))
    (tmp_path / "probe.html").write_text(PROBE)
    title = re.search("<title>(.*)</title>", chromium(tmp_path, "--dump-dom", (tmp_path / "probe.html").as_uri()))[1]
    seen = json.loads(unquote(title))
    assert not (seen["overflows"] or seen["scripts"] or seen["requests"]) and seen["heading"].startswith(ODD_NAMES[0])
    assert seen["elements"] < 40_000 and seen["smallest"] >= 10
    assert {"0", str(microbatches - 1)} <= set(seen["numbers"])
    Path("build").mkdir(exist_ok=True)
    size = f"--window-size=1140,{1400 + 100 * devices}"
    chromium(
        tmp_path, f"--screenshot={Path(f'build/page-{devices}.png').resolve()}", size, (tmp_path / "page.html").as_uri()
    )
