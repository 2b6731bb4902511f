"""A rank dies in each stage of a chunk, and of a restore. No world is lost, and no frame differs."""

import random

import pytest

from tests.harness import QUICK, Server, wait_for
from tests.server.faults.helpers import NEVER_ENDS, SIZE, ending, submit, wait_idle, with_startup_code

# The first line of `plan` says in which stage the rank kills itself, and after how many of its steps.
DIE_AS_PLANNED = """
import functools, inspect, os, pathlib, signal, time
plan = pathlib.Path(__file__).with_name("plan")
if "RANK" in os.environ:
    from worldreel.engine.ranks.conditioning import Prompts
    from worldreel.engine.ranks.runtime import Runtime

    def step(stage):
        first, *rest = plan.read_text().splitlines() or ["none 0"]
        name, left = first.split()
        if name == stage:
            plan.write_text("\\n".join([f"{name} {int(left) - 1}"] * (left != "0") + rest))
            if left == "0":
                time.sleep(0.1)  # so that what it has answered so far gets out
                os.kill(os.getpid(), signal.SIGKILL)

    def watched(stage, run, *arguments):
        if inspect.isgeneratorfunction(run):
            return (step(stage) or answer for answer in run(*arguments))
        step(stage)
        return run(*arguments)

    for kind, stage in [(Prompts, "encode"), *((Runtime, name) for name in ("denoise", "decode", "commit", "recall"))]:
        setattr(kind, stage, lambda *arguments, s=stage, run=getattr(kind, stage): watched(s, run, *arguments))
"""
CHUNKS = 20  # past the depth of a restore
STREAMS = [{"seed": 1, "actions": "w*20,l*40"}, {"seed": 2, "actions": "ik*9,d*51", "delivery": "latent_frame"}]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recovery")
    (plan := folder / "plan").touch()
    with Server(folder / "data", model=QUICK, prefix=with_startup_code(folder, DIE_AS_PLANNED)) as server:
        server.plan = plan
        yield server


def play_both(server):
    """In lockstep, each with a change of prompt. Returns their frames, and the reasons for which they waited."""
    with (
        server.stream(size=SIZE, lockstep=True, **STREAMS[0]) as one,
        server.stream(size=SIZE, lockstep=True, **STREAMS[1]) as other,
    ):
        frames, reasons = {one: b"", other: b""}, set()
        for chunk in range(CHUNKS):
            for viewer in frames:
                viewer.send("session.step", **({"prompt": f"castle {chunk}"} if chunk in (3, 17) else {}))
                while not (message := viewer.receive()).get("ends_chunk"):
                    assert message["type"] != "error", message
                    frames[viewer] += message.get("data", b"")
                    reasons.add(message.get("reason"))
                frames[viewer] += message["data"]
        return list(frames.values()), reasons


@pytest.mark.long
def test_streams_go_on_with_the_same_frames_after_a_kill_in_every_stage(server):
    unbroken, _ = play_both(server)
    rng = random.Random(1)
    # The streams alternate, so an odd number of chunks is the second's. It is cut off between two latent frames.
    kills = {"encode": rng.randint(0, 1), "denoise": 2 * rng.randint(4, 6), "decode": 3 * rng.choice([13, 15]) + 1}
    kills |= {"commit": rng.randint(22, 26), "recall": rng.randint(3, 12)}
    server.plan.write_text("\n".join(f"{stage} {steps}" for stage, steps in kills.items()))
    frames, reasons = play_both(server)
    assert server.plan.read_text() == "" and server.metric("rank_restarts_total") == len(kills)
    assert frames == unbroken and {"ranks", "restoring"} <= reasons


@pytest.mark.long
def test_a_stream_that_keeps_causing_faults_ends_and_its_neighbour_does_not(server):
    with server.stream(size=SIZE, lockstep=True) as neighbour:
        neighbour.send("session.step")
        first = neighbour.chunk()["data"]
        server.plan.write_text("denoise 0\n" * 5)
        with server.stream(size=SIZE) as guilty:
            error = ending(guilty)
        assert error["code"] == "rank_failure" and "rank 0 was killed" in error["message"]
        wait_for(server.ready)
        neighbour.send("session.step")
        assert first + neighbour.chunk()["data"] == server.frames(size=SIZE).tobytes()


def test_a_clip_fails_after_five_faults_in_quick_succession(server):
    server.plan.write_text("denoise 1\n" * 5)  # each attempt makes one chunk
    job = server.finished_job(submit(server, NEVER_ENDS))
    assert job["attempts"] == 5 and job["error"]["code"] == "rank_failure"
    assert "gave up after 5 attempts" in job["error"]["message"] and "rank 0 was killed" in job["error"]["message"]
    wait_idle(server)
    assert not list((server.folder / "clips").glob(".*"))
