"""`upscale` through the routes, the client and the command line."""

import io
import subprocess

import av
import numpy as np
import pytest

import worldreel
from tests.harness import GOLDEN, IMAGE, QUICK, WORLDREEL, Server, wait_for
from tests.upscaler import spandrel_frames

SMALL = {"size": "32x16", "num_frames": 9}


def near(ours, expected):
    return ours.shape == expected.shape and np.abs(ours.astype(int) - expected).max() <= 1


def video_size(data):
    with av.open(io.BytesIO(data)) as video:
        frame = next(video.decode(video=0))
        return frame.width, frame.height


def test_a_server_says_what_it_offers_and_refuses_the_rest(plain, locked):
    offers = [server.http.get("/v1/models").json()["data"][0]["upscale_factors"] for server in (plain, locked)]
    assert offers == [[1], [1, 2, 4]]
    for server, fields, name in (
        (plain, {"upscale": 2}, "upscale"),
        (plain, {"enable_upscaling": True}, "enable_upscaling"),
        (locked, {"upscale": 3}, "upscale"),
        (locked, {"upscale": 4, "size": "2048x16"}, "upscale"),
        (locked, {"upscale": 2, "enable_upscaling": True}, "upscale"),
        (locked, {"enable_upscaling": True, "upscaling_scale": 3}, "upscaling_scale"),
        (locked, {"enable_upscaling": True, "upscaling_model_path": "a/b"}, "upscaling_model_path"),
    ):
        response = server.post_clip(**fields)
        assert (response.status_code, response.json()["error"]["param"]) == (400, name)


def test_a_stream_is_enlarged_and_its_ledger_says_so(locked, upscaler_file):
    with locked.stream(**SMALL) as plain:
        small = plain.all_frames()
    with locked.stream(**SMALL, upscale=4) as viewer:
        assert near(viewer.all_frames(), spandrel_frames(upscaler_file, small, 4))
    assert viewer.start["lens"] == plain.start["lens"]

    def first_row(viewer):
        rows = f"/v1/sessions/{viewer.start['session_id']}/ledger"
        return wait_for(lambda: locked.http.get(rows).json().get("data"))[0]

    before, after = first_row(plain), first_row(viewer)
    assert (before["upscale"], before["upscale_ms"], after["upscale"], after["size"]) == (1, None, 4, "32x16")
    assert after["upscale_ms"] > 0 and after["nominal"] == before["nominal"]
    assert after["executed"].keys() - before["executed"].keys() == {"upscaler"}
    assert locked.metric("stage_seconds_count", stage="upscale") > 0


@pytest.mark.parametrize(
    ("fields", "factor"),
    [({"upscale": 2}, 2), ({"enable_upscaling": True}, 4), ({"enable_upscaling": True, "upscaling_scale": 2}, 2)],
)
def test_a_clip_is_enlarged(locked, fields, factor):
    job = locked.finished_job(locked.post_clip(**SMALL, **fields).json()["id"])
    assert video_size(locked.http.get(f"/v1/videos/{job['id']}/content").content) == (32 * factor, 16 * factor)
    assert job["size"] == f"{32 * factor}x{16 * factor}" and job["intrinsics"][2:] == [16 * factor, 8 * factor]


def test_a_fork_keeps_the_factor_and_a_walk_opens_with_any(locked, upscaler_file, tmp_path):
    with worldreel.Client(locked.url, api_key="open-sesame") as client:
        with client.stream("a lake", IMAGE, size="32x16", seed=1, upscale=2) as stream:
            first = next(stream).frames
            with stream.fork() as fork:
                second = next(fork).frames
            assert np.array_equal(second, next(stream).frames)
            stream.save(tmp_path / "a.walk")
        with client.stream("a lake", IMAGE, size="32x16", seed=1) as stream:
            small = [next(stream).frames for _ in range(3)]
        assert near(first, spandrel_frames(upscaler_file, small[0], 2))
        with client.stream(walk=tmp_path / "a.walk") as stream:
            restored = next(stream).frames
        assert near(restored, small[2])
        with client.stream(walk=tmp_path / "a.walk", upscale=4) as stream:
            assert near(next(stream).frames, spandrel_frames(upscaler_file, restored, 4))


@pytest.mark.slow
def test_a_clip_beyond_the_largest_size_is_finished_by_the_next_server(upscaler_file, tmp_path):
    options = {"model": QUICK, "max_size": "32x16", "max_streams": 1, "upscaler": upscaler_file}
    with Server(tmp_path / "data", **options) as server, server.stream(size="32x16", lockstep=True) as viewer:
        viewer.until("video.start")  # it holds the only slot
        job = server.post_clip(**SMALL, upscale=4).json()
        server.process.kill()
    with Server(tmp_path / "data", **options) as server:
        assert server.finished_job(job["id"])["status"] == "completed"
        assert video_size(server.http.get(f"/v1/videos/{job['id']}/content").content) == (128, 64)


@pytest.mark.slow
def test_the_command_line_enlarges_and_reports_it(upscaler_file, tmp_path):
    engine = [f"--model={QUICK}", "--device=cpu", f"--upscaler={upscaler_file}", "--sink=3", "--window=6"]
    clip = ["--prompt=a lake", f"--image={GOLDEN / 'image.png'}", "--size=32x16", "--frames=45", "--upscale=2"]
    home = f"--data-dir={tmp_path}"
    subprocess.run([*WORLDREEL, "generate", *engine, *clip, home, f"--out={tmp_path / 'a.mp4'}"], check=True)
    assert video_size((tmp_path / "a.mp4").read_bytes()) == (64, 32)
    assert "Upscaler" in subprocess.run([*WORLDREEL, "ledger", home], check=True, capture_output=True, text=True).stdout
