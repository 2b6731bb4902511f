"""A front end under pressure: large and slow uploads, too many connections, and a log that nobody reads."""

import base64
import json
import os
import random
import re
import resource
import signal
import subprocess
import time
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from itertools import pairwise
from urllib.parse import urlencode

import httpx
import msgpack
import pytest
from websockets.frames import Frame, Opcode

from tests.harness import IMAGE, IMAGE_URL, QUICK, WORLDREEL, Server, Viewer, wait_for
from tests.server.faults.helpers import (
    NEVER_ENDS,
    cut,
    delete,
    raw_socket,
    read_to_end,
    submit,
    wait_idle,
    with_startup_code,
)
from tests.watching import watcher

CLIP = {"prompt": "a lake 🌊", "size": "32x32", "num_frames": 1, "seed": 1}
MB, TIMEOUT_S, OPEN_FILES = 10**6, 2, 256
NATIVE, ADAPTER = "/v1/realtime/video", "/v1/realtime_video/generate"
# Python collects cycles by their number and not their size, so no image, message or frame may end up in one.
LIST_GARBAGE_ON_SIGUSR1 = """
import gc, signal, sys

def list_garbage(*_):
    gc.set_debug(gc.DEBUG_SAVEALL)
    gc.collect()
    held = gc.get_referents(*gc.garbage)
    held += gc.get_referents(*(value for value in held if not gc.is_tracked(value)))
    sizes = [value.nbytes if type(value).__name__ == "ndarray" else sys.getsizeof(value) for value in held]
    print("large garbage:", [size for size in sizes if size > 90_000], file=sys.stderr)

gc.disable()
signal.signal(signal.SIGUSR1, list_garbage)
"""


def padded_url(size):
    return "data:image/png;base64," + base64.b64encode(IMAGE + random.Random(0).randbytes(size * 3 // 4)).decode()


def start_text(size):
    return json.dumps(CLIP | {"type": "session.start", "reference_url": padded_url(size)}, ensure_ascii=False)


def post_json(server, size):
    return server.http.post("/v1/videos/sync", json=CLIP | {"reference_url": padded_url(size)})


def send_frame(socket, data, opcode=Opcode.TEXT, part=slice(None)):
    socket.socket.sendall(Frame(opcode, data).serialize(mask=True)[part])


@pytest.fixture(scope="module")
def tight(tmp_path_factory):
    """Little memory for requests, and few file descriptors, with no way to get more."""
    prefix = ["sh", "-c", f'ulimit -n {OPEN_FILES} && exec "$@"', "sh"]
    folder = tmp_path_factory.mktemp("tight")
    prefix += with_startup_code(folder, LIST_GARBAGE_ON_SIGUSR1)
    with Server(folder / "data", prefix=prefix, model=QUICK, request_memory_mb=20) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    """Its ranks never come, and are not needed to accept a request."""
    folder = tmp_path_factory.mktemp("impatient")
    options = {"rank_address": "127.0.0.1:0", "rank_secret": "s" * 16, "request_memory_mb": 17}
    with Server(folder, wait=False, model=QUICK, client_timeout=TIMEOUT_S, **options) as server:
        yield server


def test_large_requests_give_the_same_clip_in_every_encoding(tight):
    expected = tight.http.post("/v1/videos/sync", json=CLIP | {"reference_url": IMAGE_URL}).content
    url = padded_url(2 * MB)
    wrapped = "\r\n".join(url[at : at + 76] for at in range(0, len(url), 76)).replace("+", "-").rstrip("=")
    for body in (
        {"json": CLIP | {"reference_url": wrapped}},
        {"data": CLIP | {"reference_url": url}},
        {"data": CLIP | {"image_reference": json.dumps({"image_url": url})}, "files": {"poses": ("", b"")}},
    ):
        assert tight.http.post("/v1/videos/sync", **body).content == expected
    with tight.connect() as socket:
        text = start_text(2 * MB)
        socket.send(text[at : at + 700_001] for at in range(0, len(text), 700_001))
        viewer = Viewer(socket)
        assert len(viewer.chunks()) == 1 and viewer.start["config"]["prompt"] == CLIP["prompt"]


def test_a_form_that_is_all_escapes_is_read_exactly(tight):
    headers = {"content-type": "application/x-www-form-urlencoded"}
    for shift in range(3):  # so that each byte of an escape meets the end of a slice
        prompt = "a" * shift + "湖%+&" * 3900
        body = urlencode(CLIP | {"reference_url": IMAGE_URL, "prompt": prompt})
        assert tight.http.post("/v1/videos", content=body, headers=headers).json()["prompt"] == prompt


def test_uploads_of_every_kind_share_one_budget_and_small_requests_still_pass(tight):
    with ExitStack() as holders:
        upload = holders.enter_context(raw_socket(tight))
        upload.sendall(b"POST /v1/videos HTTP/1.1\r\nHost: x\r\nContent-Length: 7000001\r\n\r\n" + bytes(7 * MB))
        send_frame(holders.enter_context(tight.connect()), bytes(6 * MB), part=slice(-1))
        wait_for(lambda: tight.metric("request_memory_bytes") > 12.9 * MB)

        with closing(HTTPConnection(tight.url.removeprefix("http://"), timeout=90)) as hasty:  # as urllib sends it
            hasty.request("POST", "/v1/videos", bytes(9 * MB), {"Connection": "close"})
            response = hasty.getresponse()
            assert (response.status, response.getheader("retry-after")) == (429, "2")
        with tight.connect() as socket:
            socket.send(start_text(4 * MB))
            assert Viewer(socket).receive()["code"] == "queue_full"
        with tight.connect(ADAPTER) as socket:
            socket.send(msgpack.packb({"type": "init", "first_frame": bytes(4 * MB)}))
            assert "try again" in msgpack.unpackb(socket.recv(90))["content"]
        assert post_json(tight, MB // 2).status_code == 200
    wait_for(lambda: tight.metric("request_memory_bytes") < MB)
    assert post_json(tight, 4 * MB).status_code == 200
    assert "--request-memory-mb" in post_json(tight, 11 * MB).json()["error"]["message"]


def test_what_a_request_unpacks_to_and_keeps_while_it_waits_is_counted(tight):
    swollen = CLIP | {"extra_params": {"camera_action_script": [[]] * 300_000}}
    assert tight.http.post("/v1/videos", json=swollen).status_code == 413
    with ExitStack() as streams:
        options = {"size": "32x32", "streaming_pacing": {"max_lead_ms": 1}}
        for _ in range(4):
            streams.enter_context(tight.stream(**options)).chunk()
        outcomes = []
        while "queue_full" not in outcomes:
            message = streams.enter_context(tight.stream(size="832x480")).receive()
            outcomes.append(message.get("code", message["type"]))
        assert outcomes[0] == "session.queued" and "memory" in message["message"]
    wait_for(lambda: tight.metric("request_memory_bytes") < MB)


def test_idle_connections_make_way_and_busy_ones_never_take_the_last_descriptors(tight):
    logged = len(tight.log)
    with ExitStack() as connections:
        idle = [connections.enter_context(raw_socket(tight)) for _ in range(2 * OPEN_FILES)]
        clip = CLIP | {"reference_url": IMAGE_URL}
        assert httpx.post(f"{tight.url}/v1/videos/sync", json=clip, timeout=90).is_success
        assert read_to_end(idle[0]) == b""
    with ExitStack() as connections:
        answers = []
        wait_for(lambda: tight.metric("process_open_fds") < OPEN_FILES / 4)
        while b"503" not in answers:  # each is refused, and then keeps the server waiting for its body
            busy = connections.enter_context(raw_socket(tight))
            busy.sendall(b"POST /unknown HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n")
            answers.append((reply := busy.recv(1000))[9:12])
        assert OPEN_FILES / 5 < len(answers) < OPEN_FILES and b"overloaded" in reply
    wait_for(lambda: httpx.get(f"{tight.url}/health").is_success)
    assert wait_for(lambda: tight.log[logged:].count("WARNING")) == 1


def test_nothing_large_waits_for_the_garbage_collector(tight):
    """After these requests, and those of the tests above."""
    large = CLIP | {"size": "256x128", "reference_url": padded_url(MB)}
    damaged = {"reference_url": large["reference_url"].replace("iVBO", "AAAA")}
    for fields in (large, large | {"size": "33x32"}, large | {"unknown": 1}, large | damaged):
        tight.http.post("/v1/videos/sync", json=fields)
        tight.http.post("/v1/videos/sync", data=fields, files={"poses": bytes(MB)})
        with tight.stream(image_reference=None, **fields) as viewer:
            viewer.receive()
    with tight.connect(ADAPTER) as socket:
        socket.send(msgpack.packb({"type": "init", "prompt": "a", "size": "256x128", "first_frame": IMAGE}))
        socket.recv(90)
    with tight.stream(size="256x128") as viewer:
        viewer.chunk()
        with watcher(tight, viewer.start["session_id"]) as watching:
            watching.chunk()
        walk = tight.http.get(f"/v1/sessions/{viewer.start['session_id']}/walk").content
        cut(viewer)
    assert "damaged" in tight.http.post("/v1/sessions", content=walk.replace(b"poses.npy", b"other.npy")).text
    delete(tight, submit(tight, NEVER_ENDS, size="256x128"))
    wait_idle(tight)
    tight.process.send_signal(signal.SIGUSR1)
    assert wait_for(lambda: re.search(r"large garbage: (.*)\n", tight.log))[1] == "[]"


@pytest.mark.long
@pytest.mark.parametrize(("size", "reply"), [(4 * MB, "session.queued"), (13 * MB, "error")])
def test_a_slow_start_message_has_as_long_as_it_keeps_moving(impatient, size, reply):
    """It outlasts the waits for a start, a pong and, if it is refused on its way, the end of the connection."""
    frame = Frame(Opcode.TEXT, start_text(size).encode()).serialize(mask=True)
    hurried, step = len(frame) - 4 * MB, 3 * MB // 8 // 10
    with impatient.connect(ping_interval=None) as socket:
        with socket.protocol_mutex:  # as any client does while it sends
            socket.socket.sendall(frame[:hurried])
            for at in range(hurried, len(frame), step):  # 3 Mbit/s
                time.sleep(0.1)
                socket.socket.sendall(frame[at : at + step])
        assert Viewer(socket).receive()["type"] == reply


def test_a_message_that_stalls_or_is_not_utf8_is_refused_in_words(impatient):
    with impatient.connect() as stalled, impatient.connect() as garbled:
        send_frame(garbled, '{"type": "session.start", "prompt": "湖"}'.encode("gbk"))
        assert "UTF-8" in Viewer(garbled).receive()["message"]
        send_frame(stalled, bytes(1000), part=slice(500))
        assert Viewer(stalled).receive()["code"] == "client_timeout"


@pytest.mark.parametrize("seed", range(4))
def test_a_message_is_the_same_wherever_its_frames_and_packets_are_cut(impatient, seed):
    dice = random.Random(seed)
    text = json.dumps({"type": "session.resume", "resume_token": "湖" * 150}, ensure_ascii=False).encode().ljust(70_000)
    cuts = [0, *sorted(dice.choices([0, 1, 46, 125, 126, 400, 69_999], k=seed)), len(text)]
    sent = b""
    for index, (start, end) in enumerate(pairwise(cuts)):
        frame = Frame(Opcode.CONT if index else Opcode.TEXT, text[start:end], fin=end == len(text))
        sent += Frame(Opcode.PING, bytes(125)).serialize(mask=True) + frame.serialize(mask=True)
    with impatient.connect() as socket:
        while sent:
            size = dice.choice([1, 2, 7, 130, 30_001])
            socket.socket.sendall(sent[:size])
            sent = sent[size:]
            time.sleep(0.002)  # so that each is read by itself
        assert Viewer(socket).receive()["code"] == "resume_failed"


@pytest.mark.slow
def test_the_log_may_go_unread_or_lose_its_reader_and_a_low_file_limit_is_raised(tmp_path):
    command = [*WORLDREEL, "serve", "--port=0", f"--model={QUICK}", "--device=cpu", f"--data-dir={tmp_path}"]
    command = ["sh", "-c", 'ulimit -Sn 200 && exec "$@"', "sh", *command]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, pipesize=4096) as server:
        try:
            address = next(found for line in server.stdout if (found := re.search(rb"http://[^/]+", line)))[0]
            with httpx.Client(base_url=address.decode(), timeout=120, trust_env=False) as http:
                assert resource.prlimit(server.pid, resource.RLIMIT_NOFILE)[0] > 200
                for number in range(300):  # more than the pipe holds
                    assert http.delete(f"/{'x' * 180}{number}").status_code == 404
                assert any(b"x299" in line for line in server.stdout)
                server.stdout.close()
                os.kill(wait_for(lambda: http.get("/health").json()["rank_pids"])[0], signal.SIGKILL)
                assert http.post("/v1/videos/sync", json=CLIP | {"reference_url": IMAGE_URL}).status_code == 200
        finally:
            server.kill()
