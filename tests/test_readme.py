"""The examples of the README and of the first pages run as typed, against the demo."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import av
import pytest
from PIL import Image
from typer.testing import CliRunner

import worldreel
from tests.harness import Server
from worldreel.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
README = (ROOT / "README.md").read_text()
# `make` is running these tests, test_install.py installs, and the server is a fixture.
RUN_ELSEWHERE = ("make ", "python3 -m venv ", "worldreel serve")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("readme") / "data", model="demo") as server:
        yield server


def run_examples(page, server, folder):
    """Each as typed, but for the port, which may be taken. Returns what each printed."""
    (folder / ".venv").symlink_to(sys.prefix)
    variables = os.environ | {"WORLDREEL_DATA_DIR": str(server.folder), "HOME": str(folder)}
    variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{variables['PATH']}"
    printed = []
    for kind, text in re.findall(r"```(sh|python)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        if not text.startswith(RUN_ELSEWHERE):
            command = ["bash", "-eo", "pipefail", "-c"] if kind == "sh" else [sys.executable, "-c"]
            text = text.replace("localhost:8000", server.url.removeprefix("http://"))
            printed.append(subprocess.check_output([*command, text], cwd=folder, env=variables, text=True))
    return printed


def shape_of(video):
    with av.open(str(video)) as file:
        return file.streams.video[0].frames, file.streams.video[0].width, file.streams.video[0].height


@pytest.mark.slow
@pytest.mark.parametrize(
    "page, count",
    [
        ("README.md", 2),
        ("docs/python.md", 2),
        ("docs/walks.md", 4),
        pytest.param("docs/rollouts.md", 4, marks=pytest.mark.long),
    ],
)
def test_examples(page, count, server, tmp_path):
    assert len(run_examples(page, server, tmp_path)) == count


@pytest.mark.slow
def test_the_tutorial(server, tmp_path):
    with worldreel.Client(server.url) as client, client.stream(chunk_frames=1, upscale=4) as stream:  # as the player
        played = sum(len(stream.step("w").frames) for _ in range(3))
        stream.save(tmp_path / "worldreel.walk")
    *_, plan = run_examples("docs/tutorial.md", server, tmp_path)
    assert shape_of(tmp_path / "my-walk.mp4") == (played + 2 * 16, 384, 256)
    assert shape_of(tmp_path / "evening.mp4") == (1 + 5 * 16, 384, 256)
    assert shape_of(tmp_path / "snow.mp4") == (1 + 2 * 16, 96, 64)
    snow, night = Image.open(tmp_path / "two-ways.png").convert("L").resize((2, 1), Image.Resampling.BOX).tobytes()
    assert snow > 2 * night
    assert "It fits" in plan and "worldreel serve --model" in plan


@pytest.mark.slow
def test_a_castle_gets_the_warning_that_the_tutorial_promises(server):
    with worldreel.Client(server.url) as client:
        with pytest.warns(UserWarning, match="demo knows no word"):
            client.clip("a castle", frames=5)
        with client.stream("snow") as stream, pytest.warns(UserWarning, match="demo knows no word"):
            stream.set_prompt("a castle")
            stream.step("w")


@pytest.mark.slow
def test_the_window_fills_as_its_page_says(server, tmp_path):
    (printed,) = run_examples("docs/world-models.md", server, tmp_path)
    _, frames, seen, _ = zip(*(map(int, line.split()) for line in printed.splitlines()), strict=True)
    assert frames == (9, *[12] * 7) and seen == (3, 6, 9, 12, 15, 18, 18, 18)


def predict(*flags):
    return json.loads(CliRunner().invoke(app, ["ledger", "--predict", "--json", *flags], catch_exceptions=False).stdout)


@pytest.mark.parametrize(
    "model, row, smallest, gigabytes, card",
    [
        ("abot-5b", "5B", "4080", 16, "5090"),
        ("lingbot-1.3b", "1.3B", "4080", 16, "h100"),
        ("lingbot-14b", "14B", "h100", 80, "h100"),
    ],
)
def test_the_readmes_models_fit_and_run_as_the_planner_projects(model, row, smallest, gigabytes, card):
    (said,) = re.findall(rf"(?m)^\|[^|]* {row}\b.*", README)
    (flags,) = re.findall(rf"(?m)^worldreel serve (--model {model}.*)", README)
    plan = predict("--gpu", card, *shlex.split(flags))
    assert f"{plan['slowest_fps']:.0f} to {plan['projected_fps']:.0f} fps" in said and card in said.lower()
    assert f"One {gigabytes} GB card" in said
    assert predict("--gpu", smallest, "--model", model, "--precision", "fast", "--decoder", "tiny")["fits"]


def test_the_readme_links_every_page():
    assert not [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in README]


def test_every_link_leads_somewhere():
    def anchors(page):
        return [re.sub(r"[^\w\- ]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", page)]

    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target.read_text())):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken
