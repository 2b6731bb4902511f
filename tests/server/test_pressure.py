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
from urllib.parse import urlencode

import httpx
import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from websockets.frames import Frame, Opcode
from websockets.protocol import State
from websockets.server import ServerProtocol

from tests.harness import IMAGE, IMAGE_URL, QUICK, WORLDREEL, Server, Viewer, wait_for
from tests.server.faults.helpers import raw_socket, read_to_end
from worldreel.server.web.fragments import Fragmenter

CLIP = {"prompt": "a lake 🌊", "size": "32x32", "num_frames": 1, "seed": 1}
MB, TIMEOUT_S, OPEN_FILES = 10**6, 2, 256
NATIVE, ADAPTER = "/v1/realtime/video", "/v1/realtime_video/generate"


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
    with Server(tmp_path_factory.mktemp("tight"), prefix=prefix, model=QUICK, request_memory_mb=20) as server:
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
    assert tight.log[logged:].count("WARNING") == 1


@pytest.mark.slow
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


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([0, 1, 125, 126, 70_000]), min_size=1, max_size=4), st.integers(0, 999))
def test_fragments_carry_the_same_message_wherever_the_bytes_are_cut(lengths, seed):
    dice = random.Random(seed)
    parts, sent = [dice.randbytes(length) for length in lengths], b""
    for index, part in enumerate(parts):
        frame = Frame(Opcode.CONT if index else Opcode.BINARY, part, fin=index == len(parts) - 1)
        sent += Frame(Opcode.PING, b"ping").serialize(mask=True) + frame.serialize(mask=True)
    fragmenter, parser, at = Fragmenter(10**6), ServerProtocol(state=State.OPEN), 0
    while at < len(sent):
        parser.receive_data(fragmenter.feed(sent[at : (at := at + dice.choice([1, 1, 2, 7, 130, 30_001]))]))
    frames = parser.events_received()
    pieces = [frame for frame in frames if frame.opcode != Opcode.PING]
    assert parser.parser_exc is None and len(frames) - len(pieces) == len(parts)
    assert b"".join(piece.data for piece in pieces) == b"".join(parts)
    assert [piece.fin for piece in pieces] == [False] * (len(pieces) - 1) + [True]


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
