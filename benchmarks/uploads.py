"""The largest legal requests, 64 at once, in each encoding: how large does the front end grow, and does it answer?

    python benchmarks/uploads.py [--clients 64] [--only json]

It starts its own server on loopback with default limits, and caps the front end's memory. The picture is a
120-megapixel PNG with alpha, padded to the largest file. The exit status is 1 if a criterion fails.
"""

import argparse
import base64
import io
import json
import random
import resource
import socket
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlencode

import httpx
import msgpack
import numpy as np
import psutil
from PIL import Image
from websockets.client import ClientProtocol
from websockets.frames import Frame, Opcode
from websockets.uri import parse_uri

sys.path.insert(0, str(Path(__file__).parents[1]))
from benchmarks.health import health_delays
from tests.harness import Server
from worldreel.engine.inputs.image import MAX_IMAGE_BYTES
from worldreel.engine.inputs.trajectory import MAX_POSES
from worldreel.server.web.incoming import MAX_BODY_BYTES

CAP_BYTES, HEALTH_P99_MS, PATIENCE_S = 2 * 10**9, 250, 300
CLIP = {"prompt": "a lake 🌊", "size": "32x32", "num_frames": 1}
SERVED, RETRY = "served", "told to retry"


def post(address: str, kind: str, body: bytes) -> str:
    with closing(HTTPConnection(address, timeout=PATIENCE_S)) as connection:
        connection.request("POST", "/v1/videos/sync", body, {"Content-Type": kind})
        response = connection.getresponse()
        if response.status == 429 and response.getheader("Retry-After"):
            return RETRY
        return SERVED if response.status == 200 else response.read(200).decode()


def start(address: str, path: str, frame: bytes) -> str:
    """One frame, masked beforehand, so that the clients share a single copy of it."""
    uri = parse_uri(f"ws://{address}{path}")
    protocol = ClientProtocol(uri, max_size=None)
    protocol.send_request(protocol.connect())
    with socket.create_connection((uri.host, uri.port), PATIENCE_S) as connection:
        connection.sendall(b"".join(protocol.data_to_send()))
        protocol.receive_data(connection.recv(2**16))
        connection.sendall(frame)
        while True:
            for event in protocol.events_received():
                if isinstance(event, Frame) and event.opcode in (Opcode.TEXT, Opcode.BINARY):
                    message = (json.loads if event.opcode == Opcode.TEXT else msgpack.unpackb)(event.data)
                    if message["type"] == "error":
                        return RETRY if "try again" in str(message) else str(message)
                    if message["type"] in ("video.chunk_metadata", "frame_batch", "frame_batch_header"):
                        return SERVED
            if not (data := connection.recv(2**16)):
                return "closed without an answer"
            protocol.receive_data(data)
            connection.sendall(b"".join(protocol.data_to_send()))


def npy(array: np.ndarray) -> bytes:
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def requests(address: str) -> Iterator[tuple[str, Callable[[], str]]]:
    Image.new("RGBA", (12_000, 10_000), "gray").save(file := io.BytesIO(), "PNG", compress_level=1)
    image = file.getvalue() + random.Random(0).randbytes(MAX_IMAGE_BYTES - file.tell())
    url = "data:image/png;base64," + base64.b64encode(image).decode()

    def form(**files: bytes) -> Callable[[], str]:
        request = httpx.Request("POST", "/", data=CLIP, files=files)
        return partial(post, address, request.headers["content-type"], request.read())

    def as_json(**fields: str) -> bytes:
        return json.dumps(CLIP | fields | {"reference_url": url}, ensure_ascii=False).encode().ljust(MAX_BODY_BYTES)

    def message(path: str, opcode: Opcode, data: bytes) -> Callable[[], str]:
        return partial(start, address, path, Frame(opcode, data).serialize(mask=True))

    poses, lenses = np.tile(np.eye(4), (MAX_POSES - 1, 1, 1)), np.tile([500.0, 500, 416, 240], (MAX_POSES - 1, 1))
    yield "multipart", form(input_reference=image, poses=npy(poses), intrinsics=npy(lenses))
    yield "unpadded", form(input_reference=file.getvalue())
    yield "json", partial(post, address, "application/json", as_json())
    body = urlencode(CLIP | {"reference_url": ""}) + url.replace("+", "%2B").replace("/", "%2F").replace("=", "%3D")
    yield "urlencoded", partial(post, address, "application/x-www-form-urlencoded", body.encode())
    yield "websocket", message("/v1/realtime/video", Opcode.TEXT, as_json(type="session.start"))
    init = msgpack.packb(CLIP | {"type": "init", "max_chunks": 1, "first_frame": url})
    yield "msgpack", message("/v1/realtime_video/generate", Opcode.BINARY, init)


def attempt(send: Callable[[], str]) -> str:
    try:
        return send()
    except OSError as error:
        return repr(error)


def measure(server: Server, name: str, send: Callable[[], str], clients: int) -> bool:
    front_end, peak, started = psutil.Process(server.process.pid), 0, time.monotonic()
    with health_delays(server.url, every_s=0.02) as delays_ms, ThreadPoolExecutor(clients) as pool:
        answers = [pool.submit(attempt, send) for _ in range(clients)]
        while not all(answer.done() for answer in answers):
            peak = max(peak, front_end.memory_info().rss)
            time.sleep(0.01)
    counts = Counter(answer.result() for answer in answers)
    p99, worst = np.percentile(delays_ms, [99, 100], method="higher")
    passed = peak < CAP_BYTES and p99 < HEALTH_P99_MS and SERVED in counts and set(counts) <= {SERVED, RETRY}
    outcomes = ", ".join(f"{number} {outcome}" for outcome, number in sorted(counts.items()))
    figures = f"peak {peak / 1e6:.0f} MB; /health p99 {p99:.0f} ms, worst {worst:.0f} of {len(delays_ms)}"
    print("pass" if passed else "FAIL", f"{name}: {figures}; {outcomes} in {time.monotonic() - started:.0f} s")
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--only", nargs="+", help="multipart, unpadded, json, urlencoded, websocket or msgpack")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder) / "data") as server:
        psutil.Process(server.process.pid).rlimit(resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))
        results = [
            measure(server, name, send, options.clients)
            for name, send in requests(server.url.removeprefix("http://"))
            if not options.only or name in options.only
        ]
    sys.exit(not results or not all(results))


if __name__ == "__main__":
    main()
