"""Seeded malformed input, on every route: never a 500, a hang or a rank restart."""

import copy
import json
import random
from contextlib import suppress
from urllib.parse import quote

import httpx
import msgpack
import pytest
from websockets.exceptions import ConnectionClosed

from tests.harness import GOLDEN, IMAGE, IMAGE_URL, wait_for
from worldreel.server.intake.params import VideoParams
from worldreel.server.routes.realtime_messages import Start
from worldreel.server.routes.sglang_messages import Init

pytestmark = pytest.mark.slow

CASES = 250
# No URL here names a host, and this server fetches from none.
VALUES = [
    *(None, True, False, 0, -1, 1, 16, 2**31, 2**63, 2**64 - 1, -(2**63), 10**400, 0.5, 1e-320, 1e308, -0.0, 9999.0),
    *(
        float("nan"),
        float("inf"),
        "NaN",
        "1e999",
        "9" * 5000,
        "",
        " ",
        "\x00",
        "\ud800",
        "a\udfffb",
        "%s{0}",
        "湖",
        "٣",
    ),
    *("data:", "data:;base64,\ud800", "data:;base64,A", "../..", "w*" + "9" * 30, "0x0", "x" * 70_000, "null", "[]"),
    *([], [[]], [None], ["w", 1], [[["\ud800"]]], [1e308] * 3, [1e-200] * 4, [0, 0, 9999], {}, {"": {}}, {"\ud800": 1}),
    *({"image_url": 5}, {"mode": "state"}, '{"\\ud800": NaN}', "[" * 5000, json.loads("[" * 31 + "]" * 31)),
]
CLIP = {"prompt": "a lake", "size": "16x16", "num_frames": 1, "image_reference": {"image_url": IMAGE_URL}}
SCRIPTED = CLIP | {"extra_params": {"camera_action_script": [[["w"], [], []]], "flow_shift": 5}}
PACING = {"enabled": True, "max_lead_ms": 1, "max_output_bytes": 1, "idle_timeout_s": 600}
STARTS = [
    {"type": "session.start", **SCRIPTED, "format": "jpeg"},
    {"type": "session.start", **CLIP, "streaming_pacing": PACING, "video_params": {"fps": 8}},
    {"type": "session.start", **CLIP, "sampling_params": {"seed": 1, "camera_action_script": [[[], [], []]]}},
    {"type": "session.resume", "resume_token": "x", "last_generation_chunk_index": 0},
]
CAMERAS = [
    {"mode": "keys", "data": {"actions": ["w"]}},
    {"mode": "velocity", "data": {"translation": [0, 0, 1], "rotation": [0, 0, 0, 1]}},
    {"mode": "target", "data": {"translation": [0, 0, 1], "rotation": [0, 1, 0, 0]}},
]
CHANGES = [{"prompt": "a", "multi_modal_data": {"camera": camera}} for camera in CAMERAS]
CONTROLS = [
    *({"type": "session.interaction", "interaction": {"event": event, "transition_chunks": 1}} for event in CHANGES),
    {"type": "session.interaction", "interaction": {"event_id": "a", "event": {"prompt": "a"}}},
    {"type": "session.playback", "position_seconds": 1},
]
INIT = {"type": "init", "prompt": "a", "first_frame": IMAGE, "size": "16x16", "realtime_output_format": "webp"}
KEY_STATE = {"mode": "state", "transitions": [{"actions": ["w"], "client_ts_ms": 1}]}
EVENTS = [
    {"type": "event", "event_id": 1, "kind": kind, "payload": payload}
    for kind, payload in [
        ("prompt", "a"),
        ("camera_actions", [["w"], []]),
        ("camera_actions", KEY_STATE),
        ("composite_input", {"input_types": ["prompt", "camera_actions"], "prompt": "a", "camera_actions": KEY_STATE}),
    ]
]
ADAPTER = "/v1/realtime_video/generate"


@pytest.fixture
def rng(request, plain):
    """The test's random numbers. Afterwards, the server must be as it was."""
    pids, logged, frames = plain.rank_pids(), len(plain.log), plain.frames(size="16x16")
    yield random.Random(request.node.name)
    wait_for(lambda: plain.metric("requests_running") + plain.metric("requests_waiting") == 0)
    assert "Traceback" not in plain.log[logged:]
    assert plain.rank_pids() == pids and plain.metric("rank_restarts_total") == 0
    assert (plain.frames(size="16x16") == frames).all()


def places(value):
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(inner, dict | list):
            yield from places(inner)


def mutated(rng, message, names=(), values=VALUES):
    """`message` with one value, at any depth, replaced, added, removed or renamed."""
    message = copy.deepcopy(message)
    holder, key = rng.choice([*places(message), *((message, name) for name in names)])
    chance = rng.random()
    if chance < 0.1 and isinstance(holder, dict):
        holder[rng.choice(["\ud800", "", "a[b]", "x" * 70_000])] = holder.pop(key, 1)
    else:
        holder[key] = rng.choice(values)
        if chance < 0.15:
            del holder[key]
    return message


def damaged(rng, data):
    place = rng.choice([rng.randrange(len(data)), rng.randrange(min(len(data), 400))])
    extra = rng.choice([b"", rng.randbytes(3), b"\r\n", b'"', b"\xff\xfe", b"[" * 3000, b"\x91" * 3000])
    return data[:place] + extra + rng.choice([b"", data[place:], data[place + 3 :]])


def as_json(rng, message, names=()):
    text = json.dumps(mutated(rng, message, names))
    return damaged(rng, text.encode()).decode("latin-1") if rng.random() < 0.15 else text


def as_msgpack(rng, message, names=()):
    values = [*VALUES, b"", b"\xff", {1: 2}, {b"a": 1}, msgpack.ExtType(1, b"x"), msgpack.Timestamp(1)]
    data = msgpack.packb(mutated(rng, message, names, values), default=str, unicode_errors="surrogatepass")
    return damaged(rng, data) if rng.random() < 0.15 else data


def check_http(response):
    assert response.status_code < 500, (response.request.content[:500], response.text)
    if response.status_code >= 400 and "range" not in response.request.headers:
        assert set(response.json()["error"]) == {"message", "type", "param", "code"}
        assert len(response.content) < 5000


def post(server, content, kind):
    check_http(server.http.post("/v1/videos/sync", content=content, headers={"content-type": kind}))


def test_json_bodies(plain, rng):
    for _ in range(CASES):
        charset = rng.choice(["utf-8"] * 8 + ["utf-8-sig", "utf-16", "utf-32-be", "cp037"])
        body = as_json(rng, SCRIPTED, VideoParams.model_fields).encode(charset)
        post(plain, body, f"application/json; charset={charset}")


def test_forms(plain, rng):
    def text(value):
        return (value if isinstance(value, str) else json.dumps(value)).encode(errors="surrogatepass")

    for _ in range(CASES):
        fields = mutated(rng, SCRIPTED, [*VideoParams.model_fields, "extra_params[flow_shift]", "size[a]", "n[]"])
        if rng.random() < 0.3:
            body = "&".join(f"{quote(text(name))}={quote(text(value))}" for name, value in fields.items())
            post(plain, body, "application/x-www-form-urlencoded")
        else:
            part = b'--b\r\nContent-Disposition: form-data; name="%s"\r\n\r\n%s\r\n'
            body = b"".join(part % (text(name), text(value)) for name, value in fields.items()) + b"--b--"
            charset = rng.choice(["utf-8", "utf-16", "utf-7", "idna", "hex", "undefined", "none", '"'])
            post(plain, body, f"multipart/form-data; boundary=b; charset={charset}")


def test_broken_multipart_and_damaged_files(plain, rng):
    files = {name: (GOLDEN / "path" / f"{name}.npy").read_bytes() for name in ("poses", "intrinsics")}
    files["input_reference"], kind = IMAGE, "multipart/form-data; boundary=frontier"
    kinds = [
        "multipart/form-data",
        "multipart/form-data; boundary=",
        kind + "x" * 5000,
        kind.upper(),
        kind + "; a*=b''%",
    ]
    for _ in range(CASES // 2):
        name, fields = rng.choice(list(files)), {"prompt": "a", "size": "16x16", "num_frames": 5}
        sent = files | {name: damaged(rng, files[name])} if (in_file := rng.random() < 0.5) else files
        body = httpx.Request("POST", plain.url, data=fields, files=sent, headers={"content-type": kind}).read()
        post(plain, body if in_file else damaged(rng, body), rng.choice([kind] * 20 + kinds))


def test_paths_queries_and_headers(plain, rng):
    video = plain.finished_job(plain.post_clip(size="16x16", num_frames=1).json()["id"])["id"]
    paths = ["/v1/videos", "/v1/videos/@", "/v1/videos/@/content", f"/v1/videos/{video}/content", "/v1/ledger", "/@"]
    paths += ["/v1/sessions/@/ledger", f"/v1/sessions/{video}/ledger", "/v1/start_images/@", "/player/@"]
    words = [quote(str(value)[:5000], safe="", errors="surrogatepass") for value in VALUES]
    headers = [b"\xff", b"http://[", b"bytes=9-1", b"bytes=" + b"9" * 5000 + b"-", b"bytes=0-1,-2", b"%s", b"*"]
    for _ in range(CASES):
        query = f"{rng.choice(['after', 'limit', 'order', 'size', 'variant', 'ticket'])}={rng.choice(words)}"
        header = rng.choice(["origin", "range", "x-request-id", "authorization", "if-modified-since", "content-type"])
        url = f"{rng.choice(paths).replace('@', 'x' + rng.choice(words))}?{query}"
        method = rng.choice(["GET"] * 6 + ["POST", "PUT", "DELETE"])
        check_http(plain.http.request(method, url, headers={header: rng.choice(headers)}))


def native_messages(socket):
    while True:
        if isinstance(text := socket.recv(90), str):
            message = json.loads(text, parse_constant=pytest.fail)  # NaN is not JSON
            assert message.get("code") not in ("internal_error", "generation_failed", "rank_failure"), message
            yield message


def test_native_starts(plain, rng):
    for _ in range(CASES):
        with plain.connect() as socket:
            socket.send(as_json(rng, rng.choice(STARTS), Start.model_fields))
            next(message for message in native_messages(socket) if message["type"] in ("error", "video.chunk_metadata"))


def test_native_controls(plain, rng):
    with plain.stream(size="16x16", streaming_pacing=PACING) as viewer:
        messages = native_messages(viewer.socket)
        for _ in range(CASES // 10):  # a chunk after each few, so that the ranks act on whatever was accepted
            for _ in range(20):
                viewer.socket.send(as_json(rng, rng.choice(CONTROLS)))
            viewer.send("session.playback", position_seconds=1e6)
            next(message for message in messages if message["type"] == "video.chunk_metadata")
        viewer.send("session.stop")
        assert next(message for message in messages if message["type"] == "session.done")["stopped"]


def adapter_until(socket, *kinds):
    while (message := msgpack.unpackb(socket.recv(90)))["type"] not in kinds:
        if message["type"] == "frame_batch_header":
            socket.recv(90)
    assert "unexpectedly" not in message.get("content", "")


def test_adapter_inits(plain, rng):
    init = INIT | {"max_chunks": 1, "condition_inputs": {"camera_actions": [["w"]]}}
    for _ in range(CASES):
        with plain.connect(ADAPTER) as socket:
            socket.send(as_msgpack(rng, init, Init.model_fields) if rng.random() < 0.98 else "text")
            adapter_until(socket, "error", "chunk_stats")


def test_adapter_events(plain, rng):
    with plain.connect(ADAPTER) as socket:
        socket.send(msgpack.packb(INIT | {"fps": 120}))
        for _ in range(CASES // 10):
            for _ in range(20):
                socket.send(as_msgpack(rng, rng.choice(EVENTS)))
            adapter_until(socket, "chunk_stats")
        socket.send(msgpack.packb(EVENTS[0] | {"event_id": 12345}))
        while msgpack.unpackb(socket.recv(90)).get("event_id") != 12345:
            pass


@pytest.mark.parametrize("path", ["/v1/realtime/video", ADAPTER])
def test_small_messages_that_would_unpack_to_a_great_deal(plain, rng, path):
    native, adapter = "[" + "[]," * 1_000_000 + "0]", msgpack.packb([[[]] * 50_000] * 21)
    with plain.connect(path) as socket, suppress(ConnectionClosed):
        socket.send(adapter if path == ADAPTER else native)
        reply = socket.recv(90)
    assert "1,000,000" in str(reply)
