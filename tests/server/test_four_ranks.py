"""The whole product on one four-rank server, through other people's clients."""

import io
import json
from pathlib import Path

import av
import numpy as np
import pytest
from openai import OpenAI
from prometheus_client.parser import text_string_to_metric_families

from tests.harness import GOLDEN, Server

PHOTO = Path(__file__).parents[1] / "data" / "photo.jpg"
CASE = json.loads((GOLDEN / "path" / "case.json").read_text())
PEAK_TFLOPS = 0.5


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    options = {"ranks": 4, "max_streams": 1, "peak_tflops": PEAK_TFLOPS, "file_root": GOLDEN}
    with Server(tmp_path_factory.mktemp("four"), **options) as server:
        assert len(server.rank_pids()) == 4
        yield server


@pytest.fixture(scope="module")
def rollout(server):
    """The golden recorded path: 11 chunks, of which the last five evict frames from the window."""
    start = {"prompt": CASE["prompts"][0], "seed": CASE["seed"], "extra_params": {"action_path": "path"}}
    with server.stream(**start, num_frames=12 * CASE["chunks"] - 3) as viewer:
        return viewer, viewer.chunks()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_openai_sdk_turns_a_photograph_into_an_mp4(server):
    with OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        video = client.videos.create_and_poll(
            prompt="a slow walk", input_reference=PHOTO, size="832x480", extra_body={"num_frames": 7, "actions": "w*3"}
        )
        assert (video.status, video.progress, video.size, video.error) == ("completed", 100, "832x480", None)
        mp4 = client.videos.download_content(video.id).read()
    with av.open(io.BytesIO(mp4)) as container:
        stream = container.streams.video[0]
        assert (stream.codec_context.name, stream.average_rate) == ("h264", 16)
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(stream)])
    assert frames.shape == (7, 480, 832, 3)
    assert frames.std(axis=(1, 2)).min() > 1  # no blank frame


def test_a_stream_goes_on_after_the_window_rolls_and_matches_the_golden_frames(rollout):
    viewer, chunks = rollout
    assert [chunk["ledger"]["kv_length"] for chunk in chunks] == [24 * min(3 * n, 18) for n in range(1, 12)]
    assert viewer.start["kv_window"] == 24 * 18
    golden = np.load(GOLDEN / "path" / "tensors.npz")
    for index in CASE["frame_chunks"]:
        assert np.abs(viewer.pixels([chunks[index]]).astype(int) - golden[f"frames_{index}"]).max() <= 1


def test_prometheus_finds_the_flops_and_mfu_of_the_latest_chunk(server):
    with server.stream(num_frames=21) as viewer:
        viewer.chunks()
    row = server.http.get(f"/v1/sessions/{viewer.start['session_id']}/ledger").json()["data"][-1]
    families = {family.name: family for family in text_string_to_metric_families(server.http.get("/metrics").text)}
    assert all(name.startswith("worldreel_") for name in families)
    flops, mfu = (
        {(sample.labels["stage"], sample.labels["count"]): sample.value for sample in families[name].samples}
        for name in ("worldreel_chunk_flops", "worldreel_chunk_mfu")
    )
    seconds = {"dit": (row["denoise_ms"] + row["cache_write_ms"]) / 1000, "vae": row["decode_ms"] / 1000}
    assert set(mfu) == {(stage, count) for stage in seconds for count in ("nominal", "executed")}
    for stage, count in mfu:
        value = flops[stage, count]
        assert value == row[count][stage]["flops_per_chunk_all_ranks"] > 0
        assert mfu[stage, count] == pytest.approx(value / seconds[stage] / (4 * PEAK_TFLOPS * 1e12))


def missing_keys(reference, report, path=""):
    for key, value in reference.items():
        if key not in report:
            yield path + key
        elif isinstance(value, dict) and report[key] is not None:  # null: not measured
            yield from missing_keys(value, report[key], f"{path}{key}.")


def test_the_ledger_has_every_key_of_the_reference(server, rollout):
    report = server.http.get("/v1/ledger").json()
    assert list(missing_keys(json.loads((GOLDEN / "reference-ledger.json").read_text()), report)) == []
    assert (report["steady_kv"], report["tag"], report["run"]["ranks"]) == (24 * 18, "64x96", 4)
    for stage in ("dit", "vae"):
        assert sum(report[stage]["per_rank"].values()) == sum(report[stage]["by_family"].values()) > 0
    assert report["dit"]["mfu_bf16_dense"] > 0 and report["end_to_end"]["fps"] > 0
    assert server.http.get("/v1/ledger?size=160x96").json()["steady_kv"] is None


def test_a_sessions_rows_are_served_in_pages(server, rollout):
    viewer, chunks = rollout
    path = f"/v1/sessions/{viewer.start['session_id']}/ledger"
    first, rest = server.http.get(path, params={"limit": 4}).json(), server.http.get(path, params={"after": 3}).json()
    assert (first["has_more"], rest["has_more"]) == (True, False)
    rows = first["data"] + rest["data"]
    assert [row["denoise_ms"] for row in rows] == [chunk["ledger"]["denoise_ms"] for chunk in chunks]
    assert all(len(row["ranks"]) == 4 and row["sent_s"] >= row["decoded_s"] for row in rows)
    assert server.http.get("/v1/sessions/nobody/ledger").status_code == 404
