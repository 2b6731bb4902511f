"""`worldreel latents` as real processes: a kill, a rival, torchrun."""

import json
import multiprocessing
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import constants
from PIL import Image
from safetensors import safe_open
from typer.testing import CliRunner

from worldreel.commands.latents import app

VAE = Path(__file__).parents[1] / "golden" / "checkpoint" / "vae"
COMMAND = ["-m", "worldreel", "latents"]
NAMES = [f"{index % 2}/{index:02d}.png" for index in range(48)]


@pytest.fixture
def encode(tmp_path):
    """The arguments of an encode of 48 pictures, and one broken file, into tmp_path/out."""
    for name, pixels in zip(NAMES, np.random.default_rng(0).integers(0, 256, (48, 32, 32, 3), np.uint8), strict=True):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / "in" / name)
    (tmp_path / "in" / "0" / "[red]:cat:.png").write_text("broken")
    flags = ["--size", "32x32", "--shard-size", "4", "--flip", "--sample", "--seed", "3", "--device", "cpu"]
    return lambda out="out", vae=VAE: ["encode", f"{tmp_path}/in", f"--vae={vae}", *flags, f"--out={tmp_path / out}"]


def invoke(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


def shards(out):
    paths = sorted(out.glob("*.safetensors"), key=lambda path: path.name.split("_")[2])
    return [path.read_bytes() for path in paths]


@pytest.fixture
def unbroken(tmp_path, encode):
    """The shards of one plain run, with the thread count of the others, because that can change the rounding."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        assert invoke(*encode("unbroken")).exit_code == 0
    finally:
        torch.set_num_threads(threads)
    return shards(tmp_path / "unbroken")


def run_as_process(arguments, environment, hub_cache):
    os.environ.update(environment)
    constants.HF_HUB_OFFLINE, constants.HF_HUB_CACHE = True, str(hub_cache)
    torch.set_num_threads(1)
    app(arguments)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return str(free.getsockname()[1])


def test_killed_then_finished_by_two_ranks_equals_one_unbroken_run(tmp_path, encode, unbroken):
    out, processes = tmp_path / "out", multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["diffusers.models.autoencoders"])  # so that this is paid for once

    def start(arguments, **environment):
        process = processes.Process(target=run_as_process, args=(arguments, environment, tmp_path / "hub"), daemon=True)
        process.start()
        return process

    # This run takes the VAE by hub id, from a local cache.
    cached = tmp_path / "hub" / "models--someone--pipeline"
    shutil.copytree(VAE, cached / "snapshots" / ("0" * 40) / "vae")
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("0" * 40)
    first = start(encode(vae="someone/pipeline"))
    try:
        while len(list(out.glob("*.safetensors"))) < 3:
            assert first.is_alive()
            time.sleep(0.002)
        os.kill(first.pid, signal.SIGSTOP)
        assert "another encode is writing" in str(invoke(*encode()).exception)
    finally:
        first.kill()
        first.join()
    assert "the manifest lacks" in invoke("verify", out).stdout

    team = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    for rank in [start(encode(), RANK=number, **team) for number in "01"]:
        rank.join()
        assert rank.exitcode == 0

    assert shards(out) == unbroken
    summary = json.loads((out / "summary.json").read_text())
    assert summary["shards_found"] >= 2 and [rank["samples_written"] > 0 for rank in summary["ranks"]] == [True, True]
    sources = []
    for path in out.glob("*.safetensors"):
        with safe_open(path, "numpy") as file:
            sources += json.loads(file.metadata()["worldreel"])["sources"]
    assert sorted(sources) == sorted(NAMES)

    # And back to one rank, which makes a lost shard of rank 1 under its own name.
    next(out.glob("latents_rank01_*")).write_text("damaged")
    assert "(12 found, 1 written)" in invoke(*encode()).stdout
    assert invoke("verify", out).stdout == "ok: 48 samples in 13 shards\n"


@pytest.mark.long
def test_under_torchrun(tmp_path, encode, unbroken):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [sys.executable, *torchrun, f"--master-port={free_port()}", *COMMAND, *encode()]
    subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)
    assert shards(tmp_path / "out") == unbroken and any((tmp_path / "out").glob("latents_rank01_*"))


def test_encode_verify_decode(tmp_path, encode):
    result = invoke(*encode())
    assert "48 samples in 13 shards (0 found, 13 written), 1 files skipped" in result.stdout
    assert "skipped '0/[red]:cat:.png'" in result.stderr and "49/49" in result.stderr
    assert invoke("decode", tmp_path / "out", "--count", 3, "--out", tmp_path / "look.png").exit_code == 0
    with Image.open(tmp_path / "look.png") as picture:
        assert picture.size == (96, 64)

    (tmp_path / "out" / "latents_rank00_shard000001.safetensors").unlink()
    verify = [sys.executable, "-X", "importtime", *COMMAND, "verify", tmp_path / "out"]
    done = subprocess.run(verify, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "latents_rank00_shard000001.safetensors is missing\n")
    assert "error: 1 problem(s)" in done.stderr and "Traceback" not in done.stderr and " torch\n" not in done.stderr


def test_bad_arguments(tmp_path, encode):
    assert "WIDTHxHEIGHT" in str(invoke(*encode(), "--size", "big").exception)
    assert "not an output" in str(invoke("verify", tmp_path).exception)
    assert "must end in .png" in str(invoke("decode", tmp_path, "--out", "x.mp4").exception)
