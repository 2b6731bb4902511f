"""The package as users get it: installed from the files that git tracks, and run beside their own."""

import shutil
import subprocess
import sys
import sysconfig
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


def checkout(source):
    for name in run("git", "ls-files", ":!tests", ":!docs", cwd=ROOT).splitlines():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name, follow_symlinks=False)
    for command in ("init -q", "add -A", "-c user.name=test -c user.email=test@localhost commit -qm all"):
        run("git", *command.split(), cwd=source)
    return source


@pytest.mark.parametrize("way", ["editable", "wheel", "git URL"])
def test_a_script_beside_its_own_engine_and_server_generates_and_serves(way, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    source, venv, home = checkout(tmp_path / "source"), tmp_path / "venv", tmp_path / "home"
    target = {"editable": ["--editable", source], "git URL": [f"git+{source.as_uri()}"]}.get(way)
    if target is None:
        run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", tmp_path, source)
        target = list(tmp_path.glob("*.whl"))
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    python = venv / "bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-deps", *target)
    if way != "editable":
        shutil.rmtree(source)
    # Borrow the dependencies. A folder added this way does not bring in its own editable installs.
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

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
