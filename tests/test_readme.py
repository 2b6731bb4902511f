"""The examples of the README and of the first pages run as typed, against the demo."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import Server

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("readme") / "data", model="demo") as server:
        yield server


@pytest.mark.slow
@pytest.mark.parametrize("page, count", [("README.md", 4), ("docs/python.md", 3), ("docs/walks.md", 4)])
def test_examples(page, count, server, tmp_path):
    """But for `make`, which is running this test, and the port, which may be taken."""
    (tmp_path / ".venv").symlink_to(sys.prefix)
    blocks = re.findall(r"```(sh|python)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    blocks = [(kind, text) for kind, text in blocks if not text.startswith("make ")]
    variables = os.environ | {"WORLDREEL_DATA_DIR": str(server.folder), "HOME": str(tmp_path)}
    variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{variables['PATH']}"
    for kind, text in blocks:
        command = ["bash", "-eo", "pipefail", "-c"] if kind == "sh" else [sys.executable, "-c"]
        text = text.replace("localhost:8000", server.url.removeprefix("http://"))
        subprocess.run([*command, text], cwd=tmp_path, env=variables, check=True)
    assert len(blocks) == count


def test_every_link_leads_somewhere_and_the_manual_is_short():
    def anchors(page):
        return [re.sub(r"[^\w\- ]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", page)]

    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target.read_text())):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken
    assert sum(len(page.read_text().split()) for page in PAGES) < 20_000
