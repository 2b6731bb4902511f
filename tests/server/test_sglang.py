"""WS /v1/realtime_video/generate, read the way SGLang's browser client reads it."""

import io
from contextlib import ExitStack, contextmanager
from itertools import accumulate, pairwise

import msgpack
import numpy as np
import pytest
from PIL import Image
from websockets.exceptions import ConnectionClosedError, ConnectionClosedOK

from tests.harness import IMAGE, IMAGE_URL, wait_for

INIT = {"type": "init", "prompt": "a lake", "first_frame": IMAGE, "size": "96x64", "seed": 1}
BROWSER = {
    "model": "robbyant/lingbot-world-fast-diffusers",
    "fps": 25,
    "num_frames": 9,
    "num_inference_steps": 4,
    "guidance_scale": 1,
    "realtime_causal_sink_size": 9,
    "realtime_causal_kv_cache_num_frames": 18,
    "realtime_output_format": "webp",
    "output_compression": 80,
    "realtime_output_pacing": True,
}
SLOW = {"fps": 1, "realtime_output_pacing": True}  # after a chunk, the next waits for an event or for many seconds
TIMES = ("request_prepare", "scheduler_forward", "pace_wait", "header_write", "raw_payload_build", "raw_write")


def assert_browser_decodes(value):
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            assert_browser_decodes(inner)
    elif isinstance(value, int):
        assert 0 <= value < 2**32
    elif isinstance(value, str):
        assert len(value.encode()) < 2**16


class Browser:
    def __init__(self, socket):
        self.socket = socket

    def send(self, **fields):
        self.socket.send(msgpack.packb(fields))

    def event(self, kind, payload, event_id=None):
        self.send(type="event", kind=kind, payload=payload, event_id=event_id)

    def receive(self):
        message = msgpack.unpackb(self.socket.recv(90))
        assert message["type"] in ("frame_batch", "frame_batch_header", "chunk_stats", "error")
        assert_browser_decodes(message)
        if message["type"] == "frame_batch_header":
            message["payload"] = self.socket.recv(90)
        if "payload" in message:
            assert len(message["payload"]) == message["total_size"]
            assert (message["total_size"] < 2**16) == (message["type"] == "frame_batch")
        return message

    def chunk(self):
        """A chunk's batches, and its statistics."""
        batches = []
        while (message := self.receive())["type"] != "chunk_stats":
            assert message["type"] != "error", message
            batches.append(message)
        places = [(b["frame_batch_index"], b["num_frame_batches"], b["is_final_frame_batch"]) for b in batches]
        assert places == [(i, message["num_batches"], i == len(batches) - 1) for i in range(len(batches))]
        assert sum(batch["num_frames"] for batch in batches) == message["num_frames"]
        for name in ("chunk_index", "request_id", "event_id", "content_type"):
            assert {batch.get(name) for batch in batches} == {message[name]}
        return batches, message

    def pixels(self):
        """A raw chunk's frames, and the latest event that they show."""
        batches, stats = self.chunk()
        data = b"".join(batch["payload"] for batch in batches)
        return np.frombuffer(data, np.uint8).reshape(-1, 64, 96, 3), stats["event_id"]


@contextmanager
def browser(server, **fields):
    with server.connect("/v1/realtime_video/generate") as socket:
        client = Browser(socket)
        client.send(**INIT | fields)
        yield client


def state(*sets):
    return {"mode": "state", "transitions": [{"actions": list(keys), "client_ts_ms": 1.5} for keys in sets]}


def images(batch):
    ends = pairwise(accumulate(batch["payload_lengths"], initial=0))
    return [Image.open(io.BytesIO(batch["payload"][start:end])) for start, end in ends]


def test_raw_frames_are_the_native_streams_and_max_chunks_closes_it(plain):
    script = {"camera_actions": [[], ["w"], ["w", "l"], ["W", "jump"], ["a"]]}
    with browser(plain, first_frame=IMAGE_URL, max_chunks=3, num_frames=9, condition_inputs=script, other=1) as client:
        chunks = [client.chunk() for _ in range(3)]
        with pytest.raises(ConnectionClosedOK):
            client.receive()
    frames = b"".join(batch["payload"] for batches, _ in chunks for batch in batches)
    assert frames == plain.frames(num_frames=33, actions="-,w,wl,-,a").tobytes()
    (header,), stats = chunks[1]
    raw = {"content_type": "application/x-raw-rgb", "format": "rgb24", "encoding": "raw", "raw_size": 12 * 18432}
    assert (raw | {"width": 96, "height": 64, "channels": 3, "bytes_per_frame": 18432}).items() <= header.items()
    assert "event_id" not in header and len({stats["request_id"] for _, stats in chunks}) == 3
    assert all(type(stats[f"{name}_ms"]) is int for name in (*TIMES, "ws_write", "chunk_total"))
    assert 0 < stats["scheduler_forward_ms"] <= stats["chunk_total_ms"]
    assert stats["ws_payload_bytes"] > stats["raw_bytes"] == 12 * 18432
    assert len(plain.http.get(f"/v1/sessions/{stats['session_id']}/ledger").json()["data"]) == 3


def test_the_browsers_own_init_streams_webp_until_it_closes(plain):
    with browser(plain, **BROWSER, condition_inputs={"camera_actions": [["w"]]}) as client:
        chunks = [client.chunk()[0] for _ in range(2)]  # neither num_frames nor the script ends it
    assert [[batch["num_frames"] for batch in batches] for batches in chunks] == [[6, 3], [6, 6]]
    header = chunks[0][0]
    assert (header["content_type"], header["format"], header["encoding"]) == ("image/webp", "webp", "webp")
    assert [(image.format, image.size) for image in images(header)] == [("WEBP", (96, 64))] * 6
    wait_for(lambda: plain.metric("requests_running") == 0)


def test_jpeg_previews_have_the_width_and_quality_asked_for(plain):
    sizes = []
    for quality in (None, 20):
        options = {"realtime_output_format": "jpeg", "realtime_preview_max_width": 48, "output_compression": quality}
        with browser(plain, max_chunks=1, **options) as client:
            header = client.chunk()[0][0]
        assert [(image.format, image.size) for image in images(header)] == [("JPEG", (48, 32))] * 6
        for prefix, size in (("", (48, 32)), ("preview_", (48, 32)), ("source_", (96, 64))):
            assert (header[f"{prefix}width"], header[f"{prefix}height"]) == size
        sizes.append(header["total_size"])
    assert sizes[1] < sizes[0]


def test_key_states_taps_and_scripts(plain):
    events = [state("s", "wl"), state("d", "a", ""), [["j"], ["k"]]]
    with browser(plain, **SLOW) as client:
        chunks = [client.pixels()]
        for event_id, payload in zip((0, 7, 2**32 - 1), events, strict=True):
            client.event("camera_actions", payload, event_id)
            chunks.append(client.pixels())
    frames, event_ids = zip(*chunks, strict=True)
    assert event_ids == (None, 0, 7, 2**32 - 1)
    assert np.array_equal(np.concatenate(frames), plain.frames(num_frames=45, actions="-*3,wl*3,a,-*2,j,k"))


def test_a_prompt_never_changes_chunk_0_and_bad_events_change_nothing(plain):
    both = {"input_types": ["prompt", "camera_actions"], "prompt": "a desert", "camera_actions": state("w")}
    with plain.stream(streaming_pacing={"max_lead_ms": 1}) as viewer:
        native = [viewer.chunk()]
        for event in ({"prompt": "a castle"}, {"prompt": "a desert"}):
            viewer.send("session.interaction", interaction={"event": event})
            if event["prompt"] == "a desert":
                viewer.hold("w")
            viewer.send("session.playback", position_seconds=1e6)
            native.append(viewer.chunk())
    with browser(plain, **SLOW) as client:
        client.event("prompt", "a castle", 1)
        chunks = [client.pixels(), client.pixels()]
        for kind, payload, event_id, named in [
            ("composite_input", both | {"prompt": ""}, 2, "prompt"),
            ("composite_input", both | {"camera_actions": None}, 2, "camera_actions"),
            ("camera_actions", state(), 2, "transitions"),
            ("prompt", "a moon", -1, "event_id"),
            ("prompt", "a moon", 2**32, "event_id"),
            ("zoom", 2, 2, "kind"),
        ]:
            client.event(kind, payload, event_id)
            assert client.receive()["content"].startswith(f"{named}: ")
        client.event("composite_input", both, 3)
        chunks.append(client.pixels())
    frames, event_ids = zip(*chunks, strict=True)
    assert event_ids == (None, 1, 3)
    assert np.array_equal(np.concatenate(frames), viewer.pixels(native))


def test_the_queue_is_silent_and_beyond_it_is_code_1008(locked):
    wait_for(lambda: locked.metric("requests_running") == 0)
    with ExitStack() as running:
        for _ in range(4):
            running.enter_context(locked.stream(size="16x16", streaming_pacing={"max_lead_ms": 1})).chunk()
        with browser(locked, max_chunks=1) as queued:
            wait_for(lambda: locked.metric("requests_waiting") == 1)
            with browser(locked) as refused, pytest.raises(ConnectionClosedError, match="1008"):
                assert "full" in refused.receive()["content"]
                refused.receive()
            running.close()
            assert queued.chunk()[1]["chunk_index"] == 0


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"realtime_causal_kv_cache_num_frames": 24}, "realtime_causal_kv_cache_num_frames: "),
        ({"realtime_causal_kv_cache_num_frames": 45}, "--window 45"),
        ({"flow_shift": 300}, "flow_shift: "),
        ({"enable_upscaling": True}, "enable_upscaling: "),
        ({"enable_frame_interpolation": True}, "enable_frame_interpolation: "),
        ({"num_inference_steps": 8}, "num_inference_steps: "),
        ({"condition_inputs": {"action_labels": [1]}}, "condition_inputs.action_labels: "),
        ({"size": None}, "size: 832x480"),
        ({"first_frame": b"no picture"}, "first_frame: "),
        ({"first_frame": "image.png"}, "--file-root"),
        ({"type": "event"}, "type: "),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_init_is_explained_and_another_may_follow(plain, fields, words):
    with browser(plain, **fields) as client:
        error = client.receive()
        assert set(error) == {"type", "content"} and words in error["content"]
        client.send(**INIT | {"size": "16x16", "max_chunks": 1})
        assert client.chunk()[1]["num_frames"] == 9
