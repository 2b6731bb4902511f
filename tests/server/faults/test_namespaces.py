"""Ranks on two machines, each a network namespace of this test's own, started as the manual says."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save_file

from tests.harness import IMAGE, QUICK, WORLDREEL, wait_for

pytestmark = pytest.mark.slow

FRONT_END = "10.0.0.2:29600"  # on the first machine


class Machine:
    def __init__(self, stack, folder):
        self.stack, self.folder = stack, folder
        shutil.copytree(QUICK, folder / "model")
        self.holder = stack.enter_context(running(["unshare", "--net", "sleep", "600"]))
        wait_for(lambda: self.holder.name() == "sleep")
        self.inside = ["nsenter", f"--target={self.holder.pid}", "--net"]

    def ip(self, *commands):
        subprocess.run([*self.inside, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)

    def start(self, name, command):
        """Returns the process, and a function that reads its log."""
        log_file = self.folder / f"{name}.log"
        variables = {"WORLDREEL_RANK_ADDRESS": FRONT_END, "WORLDREEL_RANK_SECRET": "the same on every machine"}
        with log_file.open("w") as log:
            options = {"cwd": self.folder, "env": os.environ | variables, "stdout": log, "stderr": log}
            return self.stack.enter_context(running([*self.inside, *command], **options)), log_file.read_text

    def serve(self, name):
        flags = ["--model=model", "--ranks=2", "--device=cpu", "--data-dir=data", "--hang-timeout=10"]
        return self.start(name, [*WORLDREEL, "serve", *flags])

    def clip(self):
        script = """import httpx, sys
fields = dict(prompt="a lake", size="32x32", num_frames=21, seed=1)
files = dict(input_reference=sys.stdin.buffer.read())
reply = httpx.post("http://127.0.0.1:8000/v1/videos/sync", data=fields, files=files, timeout=200, trust_env=False)
sys.stdout.buffer.write(reply.raise_for_status().content)"""
        command = [*self.inside, sys.executable, "-c", script]
        return subprocess.run(command, input=IMAGE, stdout=subprocess.PIPE, check=True).stdout


@contextmanager
def running(command, **options):
    process = psutil.Popen(command, **options)
    try:
        yield process
    finally:
        if process.poll() is None:
            for member in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()


@pytest.mark.long
def test_ranks_join_again_after_a_cut_and_other_weights_are_refused(tmp_path):
    if not shutil.which("ip") or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    with ExitStack() as stack:
        first, second = machines = [Machine(stack, tmp_path / name) for name in ("first", "second")]
        # A bridge stands for the switch: a port that is taken out of it drops packets without a word.
        first.ip("link add switch type bridge", f"link add port type veth peer name eth0 netns {second.holder.pid}")
        first.ip("addr add 10.0.0.2/24 dev switch", "link set port master switch up", "link set switch up")
        second.ip("addr add 10.0.0.3/24 dev eth0", "link set eth0 up")
        logs = []
        for number, machine in enumerate(machines):
            machine.ip("link set lo up")
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={number}"]
            torchrun += ["--nproc-per-node=1", "--master-addr=10.0.0.2"]
            logs.append(machine.start("torchrun", [*torchrun, "-m", "worldreel", "rank"])[1])
        server, server_log = first.serve("server")
        wait_for(lambda: "ready:" in server_log(), 180)
        expected = first.clip()

        waits = logs[1]().count("waiting for the front end")
        first.ip("link set port nomaster")
        wait_for(lambda: logs[1]().count("waiting for the front end") > waits, what="the second keeper's notice")
        assert "rank 1 has not answered" in server_log()
        first.ip("link set port master switch")
        assert first.clip() == expected

        server.terminate()
        server.wait(60)
        for file in (second.folder / "model/transformer").glob("*.safetensors"):
            save_file({name: np.negative(tensor) for name, tensor in load_file(file).items()}, file)
        server, server_log = first.serve("refusing")
        assert server.wait(180) == 2 and "model: rank 1 on" in server_log() and "has the weights" in server_log()
