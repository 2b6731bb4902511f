"""The package as users get it: installed from the files that git tracks, and run beside their own."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests.harness import Server

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
SCRIPT = """
import engine, server, worldreel
assert engine.MINE and server.MINE
with worldreel.Engine(device="cpu", data_dir="d") as ours:
    ours.generate(frames=21, seed=1).save("x.npy")
print(worldreel.__file__)
"""


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def commit_a_copy(folder):
    """A repository of the files as they are now, with one test to stand for all."""
    names = run("git", "ls-files", ":!tests", ":!docs", cwd=ROOT).splitlines()
    for name in [*names, "tests/test_install.py"]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    for command in ("init -q", "add -A", "-c user.name=test -c user.email=test@localhost commit -qm all"):
        run("git", *command.split(), cwd=folder)
    return folder


def build(kind, source, output):
    """A "wheel" or an "sdist", by the setuptools that torch brings."""
    script = f"import setuptools.build_meta as backend; backend.build_{kind}({str(output)!r})"
    run(sys.executable, "-c", script, cwd=source)
    (built,) = output.iterdir()
    return built


def clone_without_links(source, clone):
    """As Git makes it on Windows, where a link becomes a small text file."""
    run("git", "clone", "--quiet", "--config", "core.symlinks=false", source, clone)
    assert (clone / "worldreel/engine").is_file()
    return clone


def test_a_wheel_has_every_file_whether_built_from_a_clone_with_or_without_links_or_from_the_sdist(tmp_path):
    source = commit_a_copy(tmp_path / "source")
    tracked = run("git", "ls-files", "engine", "server", "worldreel", cwd=source).splitlines()
    expected = {"worldreel/" + name.removeprefix("worldreel/") for name in tracked if not (source / name).is_symlink()}
    clone = clone_without_links(source, tmp_path / "clone")
    run("tar", "--extract", "--file", build("sdist", source, tmp_path / "sdist"), cwd=tmp_path)
    (unpacked,) = tmp_path.glob("worldreel-*")
    assert not (unpacked / "tests").exists()
    for folder in (source, clone, unpacked):
        with zipfile.ZipFile(build("wheel", folder, folder / "dist")) as wheel:
            assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


@pytest.mark.parametrize(
    "way", ["wheel", *(pytest.param(way, marks=pytest.mark.long) for way in ("editable", "git URL"))]
)
def test_a_script_beside_its_own_engine_and_server_generates_and_serves(way, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    source, venv, home = commit_a_copy(tmp_path / "source"), tmp_path / "venv", tmp_path / "home"
    if way == "editable":
        target = ["--editable", source]
    elif way == "wheel":
        target = [build("wheel", clone_without_links(source, tmp_path / "clone"), tmp_path / "dist")]
    else:
        target = [f"git+{source.as_uri()}"]
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    python = venv / "bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-deps", *target)
    if way != "editable":
        shutil.rmtree(source)
    # Borrow the dependencies. A folder added this way does not bring in its own editable installs.
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(str(Path(np.__file__).parents[1]))

    home.mkdir()
    found = "import importlib.util as u; print(u.find_spec('engine'), u.find_spec('server'))"
    assert run(python, "-c", found, cwd=home) == "None None\n"
    for name, text in {"engine.py": "MINE = 1", "server.py": "MINE = 1", "script.py": SCRIPT}.items():
        (home / name).write_text(text)
    assert run(python, "script.py", cwd=home).startswith(str(source if way == "editable" else venv))
    assert run(venv / "bin/worldreel", "--version").startswith("worldreel 0.")
    with Server(home / "data", command=[python, "-m", "worldreel"], model="demo") as server:
        prompt = server.http.get("/v1/models").json()["data"][0]["default_prompt"]
        assert np.array_equal(server.frames(prompt=prompt, image_reference=None, size=None), np.load(home / "x.npy"))
        assert server.http.get("/").text == (ROOT / "server/player/index.html").read_text()
