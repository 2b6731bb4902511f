"""A real server process and plain clients for it, shared by tests and benchmarks."""

import base64
import json
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
from prometheus_client.parser import text_string_to_metric_families
from websockets.sync.client import connect

GOLDEN = Path(__file__).parent / "golden"
MODEL = GOLDEN / "checkpoint"
QUICK = Path(__file__).parent / "quick"  # the same with a 4-channel VAE, for tests that need no golden frames
IMAGE = (GOLDEN / "image.png").read_bytes()
IMAGE_URL = "data:image/png;base64," + base64.b64encode(IMAGE).decode()
WORLDREEL = [sys.executable, "-m", "worldreel"]


def wait_for(condition, timeout=90, what=None):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what or condition}"
        time.sleep(0.05)
    return result


class Server:
    """`worldreel serve` on a free loopback port. Keyword arguments become flags."""

    def __init__(self, folder, wait=True, prefix=(), command=WORLDREEL, **options):
        self.folder, self.log_file = Path(folder), Path(f"{folder}.log")
        options = {"model": MODEL, "device": "cpu", "port": 0, "max_streams": 4, "data_dir": folder} | options
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items() if value is not None]
        with self.log_file.open("a") as log:
            self.process = subprocess.Popen(
                [*prefix, *command, "serve", *flags],
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                cwd=self.folder.parent,
            )
        address = re.search(r"http://[^/]+", self.process.stdout.readline())
        assert address, self.log
        self.url = address[0]
        self.headers = {"Authorization": f"Bearer {options['api_key']}"} if options.get("api_key") else {}
        self.http = httpx.Client(base_url=self.url, headers=self.headers, timeout=120, trust_env=False)
        try:
            if wait:
                self.wait_ready()
        except BaseException:
            self.close()
            raise

    @property
    def log(self):
        return self.log_file.read_text()

    def wait_for_log(self, text):
        """A thread writes the log, so a line can come after the answer that it describes."""
        wait_for(lambda: text in self.log, what=f"{text!r} in the log")

    def ready(self):
        assert self.process.poll() is None, self.log
        return self.http.get("/ready").status_code == 200

    def wait_ready(self):
        wait_for(self.ready, 180, "readiness")

    def rank_pids(self):
        return self.http.get("/health").json()["rank_pids"]

    def metric(self, name, **labels):
        """The sum of a series' samples that have these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == f"worldreel_{name}"]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def post_clip(self, path="/v1/videos", files=None, **fields):
        fields = {"prompt": "a lake", "size": "96x64", "num_frames": 21, "seed": 1} | fields
        data = {name: value for name, value in fields.items() if value is not None}
        return self.http.post(path, data=data, files={"input_reference": IMAGE} | (files or {}))

    def job(self, job_id):
        return self.http.get(f"/v1/videos/{job_id}").json()

    def finished_job(self, job_id):
        return wait_for(lambda: (job := self.job(job_id))["status"] in ("completed", "failed") and job, 180)

    def connect(self, path="/v1/realtime/video", **options):
        options = {"additional_headers": self.headers, "max_size": None, "proxy": None, "close_timeout": 1} | options
        return connect(self.url.replace("http", "ws", 1) + path, **options)

    @contextmanager
    def stream(self, **fields):
        """A connection that has sent `session.start`."""
        start = {"prompt": "a lake", "image_reference": {"image_url": IMAGE_URL}, "size": "96x64", "seed": 1}
        with self.connect() as socket:
            viewer = Viewer(socket)
            viewer.send("session.start", **start | {"format": "raw"} | fields)
            yield viewer

    def frames(self, **fields):
        with self.stream(**{"num_frames": 21} | fields) as viewer:
            return viewer.all_frames()

    def close(self):
        self.http.close()
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


class Viewer:
    def __init__(self, socket):
        self.socket, self.start = socket, None

    def send(self, kind, /, **fields):
        self.socket.send(json.dumps({"type": kind, **fields}))

    def hold(self, keys, event_id=None):
        event = {"multi_modal_data": {"camera": {"mode": "keys", "data": {"actions": list(keys)}}}}
        self.send("session.interaction", interaction={"event_id": event_id, "event": event})

    def receive(self, timeout=90):
        """The next message. A chunk's metadata comes with its binary message under "data"."""
        message = json.loads(self.socket.recv(timeout))
        if message["type"] == "video.start":
            self.start = message
        if message["type"] == "video.chunk_metadata":
            message["data"] = self.socket.recv(timeout)
            assert len(message["data"]) == message["byte_length"]
        return message

    def until(self, kind, timeout=90):
        while (message := self.receive(timeout))["type"] != kind:
            assert message["type"] not in ("error", "session.done"), message
        return message

    def chunk(self, timeout=90):
        return self.until("video.chunk_metadata", timeout)

    def chunks(self):
        """All that are left, up to `session.done`."""
        found = []
        while (message := self.receive())["type"] != "session.done":
            assert message["type"] != "error", message
            found += [message] * (message["type"] == "video.chunk_metadata")
        self.done = message
        return found

    def pixels(self, chunks):
        data = b"".join(chunk["data"] for chunk in chunks)
        return np.frombuffer(data, np.uint8).reshape(-1, self.start["height"], self.start["width"], 3)

    def all_frames(self):
        return self.pixels(self.chunks())
