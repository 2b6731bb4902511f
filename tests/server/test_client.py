"""`worldreel.Client`, and the examples."""

import io
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from tests.harness import GOLDEN, IMAGE, MODEL, wait_for
from worldreel import Client, GenerationError, InputError

REPOSITORY = Path(__file__).parents[2]
SMALL = {"size": "96x64", "seed": 1}


@pytest.fixture(scope="module")
def client(locked):
    with Client(f"{locked.url}/v1/", api_key="open-sesame") as client:
        yield client


def count_frames(file):
    with av.open(file) as container:
        return sum(1 for _ in container.decode(video=0))


def test_a_clip_reports_progress_is_saved_and_leaves_nothing_behind(client, locked, tmp_path):
    seen = []
    clip = client.clip("a lake", GOLDEN / "image.png", **SMALL, actions=["w", "", "wl"] * 2, progress=seen.append)
    assert seen == sorted(set(seen)) and (seen[0], seen[-1]) == (0, 100)
    assert (clip.size, clip.num_frames, clip.seed) == ((96, 64), 21, 1)
    clip.save(tmp_path / "clip.mp4")
    assert (tmp_path / "clip.mp4").read_bytes() == locked.post_clip("/v1/videos/sync", actions="w,-,wl,w,-,wl").content
    assert locked.http.get(f"/v1/videos/{clip.id}").status_code == 404


def test_every_form_of_image_and_a_trajectory(client, locked):
    expected = locked.post_clip("/v1/videos/sync", num_frames=5, extra_params='{"action_path": "path"}').content
    picture = Image.open(io.BytesIO(IMAGE))
    for image in (IMAGE, picture, np.asarray(picture)):
        with pytest.warns(UserWarning, match="only the first 5"):
            clip = client.clip("a lake", image, size=(96, 64), seed=1, frames=5, trajectory=GOLDEN / "path")
        assert clip.mp4 == expected


def test_an_interrupted_clip_is_cancelled(client, locked):
    def interrupt(percent):
        raise KeyboardInterrupt

    before = locked.metric("requests_total", kind="clip", outcome="cancelled")
    with pytest.raises(KeyboardInterrupt):
        client.clip("a lake", IMAGE, **SMALL, frames=10_000, progress=interrupt)
    assert locked.metric("requests_total", kind="clip", outcome="cancelled") == before + 1


def test_input_between_two_chunks_acts_on_the_next(client, locked):
    with client.stream("a lake", IMAGE, size=(96, 64), seed=np.int64(1)) as stream:
        assert (stream.size, stream.seed, stream.num_frames) == ((96, 64), 1, None)
        chunks = [next(stream)]
        stream.hold("wl")
        chunks.append(next(stream))
        stream.set_prompt("a desert")
        chunks.append(next(stream))
    assert list(stream) == [] and [chunk.index for chunk in chunks] == [0, 1, 2]
    expected = locked.frames(num_frames=33, actions="-*3,wl*6")
    assert np.array_equal(np.concatenate([chunks[0].frames, chunks[1].frames]), expected[:21])
    assert not np.array_equal(chunks[2].frames, expected[21:])
    assert [event["first_frame"] for event in chunks[2].ledger["events"]] == [21]
    wait_for(lambda: locked.metric("requests_running") == 0)


def test_a_prefetching_stream_is_made_ahead_and_ends_and_reaches_the_ledger(client, locked):
    before = locked.metric("chunks_total", kind="stream")
    with client.stream("a lake", IMAGE, size="32x32", frames=75, prefetch=True) as stream:
        first = next(stream)
        wait_for(lambda: locked.metric("chunks_total", kind="stream") >= before + 2)
        assert [len(chunk.frames) for chunk in (first, *stream)] == [9, 12, 12, 12, 12, 12, 6]
    assert client.ledger()["steady_kv"] == 18 * 4


@pytest.mark.parametrize("method", [Client.clip, Client.stream])
def test_refusals_arrive_in_the_servers_words(client, locked, method):
    with pytest.raises(InputError, match=r"^size: 1600x1600 has a larger area than the limit") as refused:
        method(client, "a lake", IMAGE, size="1600x1600")
    assert refused.value.field == "size"
    with pytest.raises(InputError, match=r"^prompt: "):
        method(client, None, IMAGE)
    with Client(locked.url, api_key="wrong") as stranger, pytest.raises(InputError, match="API key"):
        method(stranger, "a lake", IMAGE)


def test_a_full_server_is_a_generation_error(client, locked):
    wait_for(lambda: locked.metric("requests_running") == 0)
    with ExitStack() as streams:
        for _ in range(4):
            streams.enter_context(client.stream("a lake", IMAGE, size="16x16"))
        streams.enter_context(locked.stream(size="16x16")).until("session.queued")
        for method in (client.clip, client.stream):
            with pytest.raises(GenerationError, match="the queue of 1 is full"):
                method("a lake", IMAGE)
    wait_for(lambda: locked.metric("requests_running") == 0)


def test_no_server_is_a_connection_error():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with Client(f"http://127.0.0.1:{deaf.getsockname()[1]}") as client, pytest.raises(ConnectionError):
            client.ledger()


def test_importing_the_client_loads_nothing_heavy():
    code = "import sys, worldreel; worldreel.Client; print({'torch', 'fastapi', 'av'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


WITHOUT_POSIX = """
import os, sys
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pty", "pwd", "resource", "syslog", "termios", "tty"]))
for name in ["fork", "getuid", "memfd_create", "pread", "sched_getaffinity", "O_NONBLOCK"]:
    vars(os).pop(name, None)

import worldreel

url, image = sys.argv[1:]
with worldreel.Client(url) as client:
    client.clip("a lake", image, size="32x32", frames=5).save("clip.mp4")
    with client.stream("a lake", image, size="32x32") as stream:
        frames = stream.step("w").frames
        stream.save("stream.walk")
print(frames.shape)
"""


def test_the_client_needs_no_module_that_windows_lacks(plain, tmp_path):
    command = [sys.executable, "-c", WITHOUT_POSIX, plain.url, GOLDEN / "image.png"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "(9, 32, 32, 3)\n"
    assert count_frames(tmp_path / "clip.mp4") == 5 and (tmp_path / "stream.walk").stat().st_size


def run_example(name, where, folder):
    command = [sys.executable, REPOSITORY / "examples" / name, GOLDEN / "image.png", where, "96x64"]
    subprocess.run(command, cwd=folder, check=True, timeout=200)


@pytest.mark.slow
def test_the_examples(plain, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # for the default data folder
    run_example("openai_clip.py", plain.url, tmp_path)
    assert count_frames(tmp_path / "clip.mp4") == 32
    run_example("websocket_stream.py", plain.url, tmp_path)
    assert count_frames(tmp_path / "stream.mp4") >= 57
    run_example("engine_stream.py", MODEL, tmp_path)
    assert Image.open(tmp_path / "last_frame.png").size == (96, 64)
