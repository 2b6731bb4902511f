"""The package as users get it: built from the files that git tracks, and run far from the checkout."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np

from tests.harness import Server

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def test_a_wheel_generates_and_serves_outside_the_checkout(tmp_path):
    source, venv = tmp_path / "source", tmp_path / "venv"
    for name in run("git", "ls-files", ":!tests", ":!docs", cwd=ROOT).splitlines():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name, follow_symlinks=False)
    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", tmp_path, source)
    shutil.rmtree(source)
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    (wheel,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "--quiet", "--no-deps", wheel)
    # Borrow the dependencies. A folder added this way does not bring in its own editable installs.
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert str(venv) in run(venv / "bin/python", "-c", "import worldreel.engine as e; print(e.__file__)", cwd=tmp_path)

    command = venv / "bin/worldreel"
    run(
        command,
        "generate",
        "--device",
        "cpu",
        "--frames",
        21,
        "--seed",
        1,
        "--out",
        "x.npy",
        "--data-dir",
        "d",
        cwd=tmp_path,
    )
    with Server(tmp_path / "data", command=[command], model="demo") as server:
        streamed = server.frames(
            prompt=server.http.get("/v1/models").json()["data"][0]["default_prompt"], image_reference=None, size=None
        )
        assert np.array_equal(streamed, np.load(tmp_path / "x.npy"))
        assert server.http.get("/").text == (ROOT / "server/player/index.html").read_text()
