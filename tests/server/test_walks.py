"""Walks and presets through the routes and `Client`, on the quick model."""

import io
import threading

import av
import numpy as np
import openai
import pytest

import worldreel
from tests.harness import IMAGE, QUICK, Server, wait_for

START = {"prompt": "a lake", "image": IMAGE, "size": "32x32", "seed": 1}
CUT = 15  # past the depth of a restore


@pytest.fixture(scope="module")
def server(quick_server):
    return quick_server


@pytest.fixture(scope="module")
def client(server):
    with worldreel.Client(server.url) as client:
        yield client


def clip(server, files=None, **fields):
    response = server.http.post("/v1/videos/sync", data=fields, files=files)
    assert response.status_code == 200, response.text
    return response


def test_a_client_saves_forks_continues_and_rewinds_as_an_engine_does(client, quick_engine, tmp_path):
    with client.stream(**START) as stream:
        past = [stream.step("wl") for _ in range(CUT - 1)]
        stream.set_prompt("a desert")
        past.append(stream.step([0.5, 0, -0.25, 0]))
        stream.save(file := tmp_path / "a.walk")
        with stream.fork() as copied, stream.fork() as queued:
            expected, forked = stream.step("s"), copied.step("s")
            stream.close()
            chunks = [forked, queued.step("s")]
    with client.stream(walk=file) as continued, client.stream(walk=file, at=3) as rewound:
        chunks.append(continued.step("s"))
        assert np.array_equal(rewound.step("wl").frames, past[3].frames)
    with quick_engine.stream(walk=file) as local:
        chunks.append(local.step("s"))
    for chunk in chunks:
        assert chunk.index == CUT and np.array_equal(chunk.frames, expected.frames)
        assert np.array_equal(chunk.poses, expected.poses)


def test_a_streams_walk_is_served_after_its_end_and_makes_a_clip(server):
    with server.stream(size="32x32", actions="w*6") as viewer:
        viewer.chunks()
    name, expected = (
        viewer.start["session_id"],
        server.post_clip("/v1/videos/sync", size="32x32", actions="w*6").content,
    )
    wait_for(lambda: list((server.folder / "sessions" / name).glob("latents-*")))
    whole, small = (server.http.get(f"/v1/sessions/{name}/walk", params={"latents": kept}) for kept in (True, False))
    assert len(small.content) < len(whole.content)
    uploaded = server.http.post("/v1/sessions", content=whole.content).json()
    assert (uploaded["chunks"], uploaded["num_frames"], uploaded["prompt"]) == (2, 21, "a lake")
    assert clip(server, walk=name).content == clip(server, walk=uploaded["id"]).content == expected
    assert clip(server, files={"walk": small.content}).content == expected
    assert clip(server, walk=name, at=1, actions="w*3").content == expected


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_openai_sdk_extends_a_clip_by_its_file_or_its_id(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as sdk:
        first, unbroken = (
            sdk.videos.create_and_poll(
                prompt="a lake", input_reference=IMAGE, size="32x32", seconds=seconds, extra_body={"seed": 1}
            )
            for seconds in "15"
        )
        mp4, expected = (sdk.videos.download_content(video.id).read() for video in (first, unbroken))
        for source in ({"video": mp4}, {"video": openai.omit, "extra_body": {"video": {"id": first.id}}}):
            longer = sdk.videos.poll(sdk.videos.extend(prompt="a lake", seconds="4", **source).id)
            assert (longer.status, longer.seconds) == ("completed", "5")
            assert sdk.videos.download_content(longer.id).read() == expected
        with av.open(io.BytesIO(expected)) as video:
            assert video.streams.video[0].frames == 80
        sdk.videos.delete(first.id)
        with pytest.raises(openai.NotFoundError, match="not a finished clip"):
            sdk.videos.extend(prompt="a lake", seconds="4", video=mp4)
    assert server.http.get(f"/v1/sessions/{first.id}/walk").status_code == 404


def test_bad_walks_and_ids_are_refused_by_name(server):
    refused = server.http.post("/v1/sessions", content=b"not a zip")
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "walk")
    for name in ("nobody", "../jobs", "a" * 200, "\0"):
        unknown = server.http.post("/v1/videos", json={"walk": name})
        assert (unknown.status_code, unknown.json()["error"]["param"]) == (404, "walk")


@pytest.mark.slow
def test_streams_with_different_presets_each_equal_an_engine_started_with_it(client, tmp_path):
    presets = [{"sink": 2, "window": 7, "chunk_frames": 2, "shift": 3}, {"sink": 9, "window": 12, "steps": 2}]
    with client.stream(**START, **presets[0]) as one, client.stream(**START, **presets[1]) as other:
        interleaved = zip(*[(one.step("wl").frames, other.step("wl").frames) for _ in range(6)], strict=True)
    for preset, frames in zip(presets, interleaved, strict=True):
        with Server(tmp_path / str(preset["sink"]), model=QUICK, **preset) as started:
            alone = started.frames(size="32x32", num_frames=sum(map(len, frames)), actions="wl*18")
        assert np.array_equal(np.concatenate(frames), alone)
    for field, value in {"window": 19, "chunk_frames": 4, "steps": 5, "sink": 16}.items():
        with pytest.raises(worldreel.InputError, match=r"slot holds|at most 4|cannot hold"):
            client.stream(**START, **{field: value})


def test_a_prompt_that_is_slow_to_clean_holds_up_no_other_stream(client):
    with client.stream(**START) as slow, client.stream(**START) as other:
        next(slow), next(other)
        slow.set_prompt("&" + "amp;" * 3999)
        waiter = threading.Thread(target=next, args=(slow,))
        waiter.start()
        next(other)
        assert waiter.is_alive()
        waiter.join()


def test_a_cut_prompt_gets_a_warning(client):
    with pytest.warns(UserWarning, match="was cut"):
        client.stream(**START | {"prompt": "the lake " * 600}).close()
