"""Many clients and failing ranks on one real server: does it lose a clip, leak, or stop answering?

    python benchmarks/soak.py [--seconds 600] [--clients 50] [--ranks 2]

It starts its own server on loopback with the quick test model. Nobody reads its log during the middle third.
Levels are compared at rest: once after a short warm-up with the same mix, and once at the end.
The exit status is 1 if a criterion fails.
"""

import argparse
import fcntl
import hashlib
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from threading import Lock, Timer
from typing import Any

import numpy as np
import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))
from benchmarks.health import health_delays
from tests.harness import QUICK, Server, Viewer

SIZE, FRAMES, SEEDS = "32x32", 33, 4
KEPT_S = 15
OPTIONS = {"hang_timeout": 8, "client_timeout": 10, "resume_window": 5, "ledger_rows": 100}
OPTIONS |= {"clip_ttl": KEPT_S, "walk_ttl": KEPT_S}
FAULT_EVERY_S, CLIP_LIMIT_S = 60, 400
SLOTS, MIN_SERVED, LOG_PIPE_BYTES = 8, 0.9, 4096
# What may be left over. The disk's share is for SQLite's two write-ahead logs, and threads are pooled on demand.
ALLOWANCES = {"front end MB": 15, "ranks MB": 30, "threads": 4, "open files": 0, "disk MB": 8, "clip files": 0}


class QueueFull(Exception):
    """The only refusal that is in order. A rank's fault must end neither a clip nor a stream."""


class Clients:
    """Each action is one visit by one user."""

    def __init__(self, server: Server) -> None:
        self.server, self._lock = server, Lock()
        self.counts: Counter[str] = Counter()
        self.results: dict[tuple[str, int], set[str]] = {}
        self.surprises: list[str] = []

    def count(self, what: str) -> None:
        with self._lock:
            self.counts[what] += 1

    def note(self, kind: str, seed: int, data: bytes) -> None:
        self.results.setdefault((kind, seed), set()).add(hashlib.sha256(data).hexdigest())

    def run(self, number: int, deadline: float) -> None:
        dice = random.Random(number)
        actions = [self.clip] * 3 + [self.sync_clip, self.cancel, self.stream, self.resume, self.steer, self.drop]
        time.sleep(3 * dice.random())
        while time.monotonic() < deadline:
            action = dice.choice(actions)
            try:
                action(dice)
                self.count(action.__name__)
                self.count("served")
            except QueueFull:
                self.count("queue_full")
                time.sleep(2)
            except Exception as error:
                self.surprises.append(f"{action.__name__}: {error!r}"[:300])
            time.sleep(dice.random())

    def post(self, seed: int, path: str = "/v1/videos", frames: int = FRAMES) -> Any:
        response = self.server.post_clip(path, size=SIZE, num_frames=frames, seed=seed)
        if response.status_code == 429:
            raise QueueFull
        assert response.status_code == 200, response.text
        return response

    def clip(self, dice: random.Random) -> None:
        seed, deadline = dice.randrange(SEEDS), time.monotonic() + CLIP_LIMIT_S
        job = self.post(seed).json()
        self.count("clips accepted")
        while job["status"] in ("queued", "in_progress") and time.monotonic() < deadline:
            time.sleep(1)
            job = self.server.job(job["id"])
        assert job["status"] == "completed", job["error"] or job["status"]
        self.note("clip", seed, self.server.http.get(f"/v1/videos/{job['id']}/content").raise_for_status().content)
        self.count("clips downloaded")

    def sync_clip(self, dice: random.Random) -> None:
        seed = dice.randrange(SEEDS)
        self.note("clip", seed, self.post(seed, "/v1/videos/sync").content)

    def cancel(self, dice: random.Random) -> None:
        job_id = self.post(0, frames=14_400).json()["id"]
        if dice.random() < 0.5:  # while it runs, and otherwise most likely while it waits
            while self.server.job(job_id)["status"] == "queued":
                time.sleep(1)
        time.sleep(dice.random())
        self.server.http.delete(f"/v1/videos/{job_id}").raise_for_status()

    def stream(self, dice: random.Random) -> None:
        seed = dice.randrange(SEEDS)
        with self.server.stream(size=SIZE, num_frames=FRAMES, seed=seed) as viewer:
            self.note("stream", seed, b"".join(take(viewer, 3)))
            viewer.until("session.done")

    def resume(self, dice: random.Random) -> None:
        seed = dice.randrange(SEEDS)
        with self.server.stream(size=SIZE, num_frames=FRAMES, seed=seed, resumable=True) as viewer:
            chunks, token = take(viewer, 1), viewer.start["resume_token"]
            viewer.socket.socket.shutdown(socket.SHUT_RDWR)
        with self.server.connect() as connection:
            viewer = Viewer(connection)
            viewer.send("session.resume", resume_token=token, last_generation_chunk_index=0)
            self.note("stream", seed, b"".join(chunks + take(viewer, 2)))

    def steer(self, dice: random.Random) -> None:
        with self.server.stream(size=SIZE, format=dice.choice(["m4s", "jpeg"]), streaming_pacing={}) as viewer:
            for _ in range(dice.randint(1, 4)):
                take(viewer, 1)
                viewer.hold(dice.choice("wasd"))
                viewer.send("session.playback", position_seconds=9999)

    def drop(self, dice: random.Random) -> None:
        with self.server.stream(size=SIZE, format="m4s", resumable=dice.random() < 0.5) as viewer:
            take(viewer, dice.randrange(3))
            viewer.socket.socket.shutdown(socket.SHUT_RDWR)


def take(viewer: Viewer, count: int) -> list[bytes]:
    chunks: list[bytes] = []
    while len(chunks) < count:
        message = viewer.receive()
        if message.get("code") == "queue_full":
            raise QueueFull
        assert message["type"] not in ("error", "session.done"), message
        chunks += [message["data"]] if "data" in message else []
    return chunks


@contextmanager
def logged_server(folder: Path, **options: Any) -> Iterator[tuple[Server, subprocess.Popen]]:
    """A server whose log goes through a small pipe, and the process that reads it."""
    os.mkfifo(pipe := folder / "pipe")
    with open(pipe, "r+b", buffering=0) as source, open(folder / "data.log", "a") as log:
        fcntl.fcntl(source, fcntl.F_SETPIPE_SZ, LOG_PIPE_BYTES)
        with subprocess.Popen(["cat"], stdin=source, stdout=log) as reader:
            try:
                with Server(folder / "data", prefix=["sh", "-c", 'exec "$@" 2>"$0"', pipe], **options) as server:
                    yield server, reader
            finally:
                reader.kill()


def stop_reader(server: Server, reader: subprocess.Popen, seconds: float, backlog: list[int]) -> None:
    """Notes how many bytes of the log came through at once when the reader went on."""
    reader.send_signal(signal.SIGSTOP)
    time.sleep(seconds)
    before = server.log_file.stat().st_size
    reader.send_signal(signal.SIGCONT)
    time.sleep(1)
    backlog.append(server.log_file.stat().st_size - before)


def load(clients: Clients, count: int, seconds: float, fault_every_s: float | None = None) -> int:
    """Returns the number of faults made. One in three is a stop rather than a kill."""
    server, deadline, faults = clients.server, time.monotonic() + seconds, 0
    with ThreadPoolExecutor(count) as pool:
        for number in range(count):
            pool.submit(clients.run, number + round(seconds) * count, deadline)
        while fault_every_s and time.monotonic() + fault_every_s < deadline:
            time.sleep(fault_every_s)
            if server.ready():
                pids = server.rank_pids()
                os.kill(pids[faults % len(pids)], signal.SIGSTOP if faults % 3 == 1 else signal.SIGKILL)
                faults += 1
    return faults


def levels(server: Server) -> dict[str, float]:
    """At rest, once parked streams and finished clips have had time to expire."""
    server.wait_ready()
    server.frames(size=SIZE)  # a group that has made no chunk yet is smaller
    time.sleep(KEPT_S + 7)
    front_end = psutil.Process(server.process.pid)
    return {
        "front end MB": front_end.memory_info().rss / 1e6,
        "ranks MB": sum(psutil.Process(pid).memory_info().rss for pid in server.rank_pids()) / 1e6,
        "threads": front_end.num_threads(),
        "open files": front_end.num_fds(),
        "disk MB": sum(file.stat().st_size for file in server.folder.rglob("*") if file.is_file()) / 1e6,
        "clip files": len(list((server.folder / "clips").iterdir())),
    }


def soak(server: Server, reader: subprocess.Popen, count: int, seconds: float) -> list[tuple[bool, str]]:
    clients = Clients(server)
    load(clients, count, min(seconds / 6, 20))
    before = levels(server)
    backlog: list[int] = []
    Timer(seconds / 3, stop_reader, (server, reader, seconds / 3, backlog)).start()
    with health_delays(server.url, every_s=0.1) as delays_ms:
        faults = load(clients, count, seconds, min(FAULT_EVERY_S, seconds / 3))
    after = levels(server)

    visits = ", ".join(f"{name}: {number}" for name, number in sorted(clients.counts.items()))
    print(visits, *clients.surprises[:20], f"load average: {os.getloadavg()[0]:.1f}", sep="\n")
    accepted, downloaded = clients.counts["clips accepted"], clients.counts["clips downloaded"]
    restarts, retries = server.metric("rank_restarts_total"), server.metric("clip_retries_total")
    running, waiting = server.metric("requests_running"), server.metric("requests_waiting")
    varied = sum(len(hashes) > 1 for hashes in clients.results.values())
    p50, p99, worst = np.percentile(delays_ms, [50, 99, 100], method="higher")
    errors = server.log.count("unexpected failure") + server.metric("http_responses_total", status="500")
    served, refused = clients.counts["served"], clients.counts["queue_full"]
    lost = sum("rank_failure" in surprise for surprise in clients.surprises)
    return [
        (served > MIN_SERVED * (served + refused), f"most visits are served: {served}, and {refused} told to retry"),
        (not lost, f"no fault ends a stream or a clip: {lost} ended"),
        (sum(backlog) > 2 * LOG_PIPE_BYTES, f"the log outgrew its pipe while unread, and came later: {sum(backlog)} B"),
        (0 < accepted == downloaded, f"no clip is lost: {downloaded} of {accepted} downloaded, {retries:g} retries"),
        (not varied, f"a seed always gives the same result: {varied} of {len(clients.results)} varied"),
        (0 < faults == restarts, f"one restart for each fault: {restarts:g} for {faults}"),
        (not clients.surprises and not errors, f"no surprises: {len(clients.surprises)} in clients, {errors:g} logged"),
        (running == waiting == 0, f"the gauges return to 0: {running:g} running, {waiting:g} waiting"),
        *(
            (after[name] <= before[name] + extra, f"{name}: {before[name]:.4g} -> {after[name]:.4g} (allowed +{extra})")
            for name, extra in ALLOWANCES.items()
        ),
        (p99 < 100, f"/health p99 < 100 ms: p50 {p50:.1f}, p99 {p99:.1f}, worst {worst:.1f} of {len(delays_ms)}"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=50)
    parser.add_argument("--ranks", type=int, default=2)
    options = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    room = {"max_streams": SLOTS, "max_queue": max(0, options.clients - SLOTS)}  # parked streams can still fill it
    with (
        tempfile.TemporaryDirectory() as folder,
        logged_server(Path(folder), model=QUICK, ranks=options.ranks, **room, **OPTIONS) as (server, reader),
    ):
        server.http.timeout = CLIP_LIMIT_S
        criteria = soak(server, reader, options.clients, options.seconds)
        if not all(passed for passed, _ in criteria):
            print(*[line for line in server.log.splitlines() if " INFO " not in line][-40:], sep="\n", file=sys.stderr)
    for passed, text in criteria:
        print("pass" if passed else "FAIL", text)
    sys.exit(not all(passed for passed, _ in criteria))


if __name__ == "__main__":
    main()
