"""Do watchers disturb the player, and what does one cost?

    python benchmarks/watchers.py crowd [--seconds 30] [--watchers 100] [--stalled 10]
    python benchmarks/watchers.py cost [--seconds 8] [--size 832x480]

crowd: a player paced as the page is walks through the demo alone, then among watchers for twice as long, and then alone
again. The watchers are spread over live.mp4, live.mjpeg and the WebSocket, and some stop reading. All join within a
second, from a process of low priority. The exit status is 1 if the player misses more deadlines, or memory grows.

cost: the front end's CPU time for one format's encoding, and for each further watcher. No model makes 832x480 in real
time on a CPU, so the watchers get a pan across a photograph at 16 frames a second, in place of the stream's frames.
"""

import argparse
import asyncio
import itertools
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from multiprocessing.sharedctypes import SynchronizedArray
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np
import psutil
from PIL import Image
from websockets.asyncio.client import connect

from worldreel import cli
from worldreel.engine.driver.events import FramesDecoded, Subscriber
from worldreel.engine.driver.manager import Manager
from worldreel.engine.driver.session import Session
from worldreel.engine.inputs.controls import Sample

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.harness import QUICK, Server
from tests.watching import raw_get, watcher

FPS, REPORT_S = 16, 0.1
KINDS = ("live.mp4", "live.mjpeg", "socket")
MOST_GROWTH_MB = 2  # beyond what the player's own walk adds
PHOTO, PAN_PIXELS = Path(__file__).parents[1] / "tests/data/photo.jpg", 256


def cpu_time(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


# The watchers


async def read_forever(url: str, session_id: str, kind: str, received: SynchronizedArray, index: int) -> None:
    address = urlsplit(url)
    if kind == "socket":
        async with connect(f"ws://{address.netloc}/v1/realtime/video", proxy=None, max_size=None) as socket:
            await socket.send(json.dumps({"type": "session.watch", "session_id": session_id}))
            async for message in socket:
                received[index] += len(message)
    else:
        reader, writer = await asyncio.open_connection(address.hostname, address.port, limit=2**20)
        writer.write(f"GET /v1/sessions/{session_id}/{kind} HTTP/1.1\r\nHost: {address.netloc}\r\n\r\n".encode())
        while data := await reader.read(2**20):
            received[index] += len(data)


def run_readers(url: str, session_id: str, kinds: list[str], received: SynchronizedArray) -> None:
    async def run() -> None:
        async with asyncio.TaskGroup() as tasks:
            for index, kind in enumerate(kinds):
                tasks.create_task(read_forever(url, session_id, kind, received, index))
                await asyncio.sleep(0.005)

    os.nice(19)  # real watchers are on other machines, and take no CPU time from a rank
    asyncio.run(run())


@contextmanager
def readers(server: Any, session_id: str, kinds: list[str]) -> Iterator[SynchronizedArray]:
    """Gives the bytes that each has received so far."""
    received = multiprocessing.Array("q", len(kinds), lock=False)
    process = multiprocessing.Process(target=run_readers, args=(server.url, session_id, kinds, received))
    process.start()
    try:
        yield received
        assert process.is_alive()
    finally:
        process.kill()
        process.join()


def first_picture_ms(server: Any, session_id: str, format: str) -> float:
    started = time.perf_counter()
    with watcher(server, session_id, format) as newcomer:
        newcomer.chunk()
        return 1000 * (time.perf_counter() - started)


# A crowd


class Player(threading.Thread):
    """Plays by the clock, reports its playhead, and keeps each chunk's slack."""

    def __init__(self, viewer: Any) -> None:
        super().__init__(daemon=True)
        self._viewer = viewer
        self.slacks_ms: list[float] = []

    def run(self) -> None:
        position_s, made_s, reported_at = 0.0, 0.0, time.monotonic()
        with suppress(Exception):  # the socket closes at the end. An earlier failure shows as too few chunks
            while True:
                with suppress(TimeoutError):
                    message = self._viewer.receive(max(0, reported_at + REPORT_S - time.monotonic()))
                    if message["type"] == "video.chunk_metadata":
                        made_s = (message["first_frame"] + message["num_frames"]) / FPS
                        self.slacks_ms.append(message["ledger"]["deadline_slack_ms"] or 0)
                if (now := time.monotonic()) >= reported_at + REPORT_S:
                    position_s, reported_at = min(made_s, position_s + now - reported_at), now
                    self._viewer.send("session.playback", position_seconds=position_s)


class Phase(NamedTuple):
    slacks_ms: list[float]
    growth_mb: float

    @property
    def missed(self) -> int:
        return sum(slack < 0 for slack in self.slacks_ms)


def play_for(seconds: float, name: str, player: Player, front_end: psutil.Process) -> Phase:
    first, memory, cpu_s = len(player.slacks_ms), front_end.memory_info().rss, cpu_time(front_end)
    time.sleep(seconds)
    phase = Phase(player.slacks_ms[first:], (front_end.memory_info().rss - memory) / 1e6)
    print(
        f"{name}: missed {phase.missed} of {len(phase.slacks_ms)} deadlines; slack: median "
        f"{statistics.median(phase.slacks_ms):.0f} ms, least {min(phase.slacks_ms):.0f} ms; front end: "
        f"{(cpu_time(front_end) - cpu_s) / seconds:.1%} of a core, {memory / 1e6:.1f} MB {phase.growth_mb:+.1f}"
    )
    return phase


def crowd(folder: Path, seconds: float, watchers: int, stalled: int) -> bool:
    options = {"format": "m4s", "delivery": "latent_frame", "chunk_frames": 1, "image_reference": None}
    with (
        Server(folder, model="demo", max_streams=1) as server,
        server.stream(streaming_pacing={"mode": "just_in_time"}, **options) as viewer,
    ):
        viewer.hold("w")
        session_id, front_end = viewer.until("video.start")["session_id"], psutil.Process(server.process.pid)
        (player := Player(viewer)).start()
        time.sleep(5)  # for the server's estimate of a chunk's time to settle
        alone = [play_for(seconds, "alone", player, front_end)]
        kinds = list(itertools.islice(itertools.cycle(KINDS), watchers - stalled))
        with readers(server, session_id, kinds) as received:
            path = f"/v1/sessions/{session_id}/live.mjpeg"  # the address that fills a socket's buffers soonest
            unread = [raw_get(server, path, receive_bytes=4096) for _ in range(stalled)]
            watched = [play_for(seconds, "as the watchers join and stall", player, front_end)]
            print(f"{server.metric('watchers'):.0f} watch; a newcomer's first picture:", end=" ")
            print(*(f"{name} {first_picture_ms(server, session_id, name):.0f} ms" for name in ("m4s", "jpeg")))
            before = list(received)
            watched.append(play_for(seconds, "among them", player, front_end))
            still_reading = sum(now > then for now, then in zip(received, before, strict=True))
            print(f"{server.metric('watchers'):.0f} watch, and {still_reading} of {len(kinds)} readers got video")
            for connection in unread:
                connection.close()
        alone.append(play_for(seconds, "alone again", player, front_end))
    keeps_pace = all(len(phase.slacks_ms) > 0.9 * seconds * FPS / 4 for phase in alone + watched)
    undisturbed = sum(phase.missed for phase in watched) <= sum(phase.missed for phase in alone)
    flat = watched[-1].growth_mb <= max(0, alone[0].growth_mb) + MOST_GROWTH_MB
    return keeps_pace and undisturbed and flat and still_reading == len(kinds)


# The cost of one


def show_photograph() -> None:
    """In the server's process. Only watchers subscribe to a session that the manager already has."""
    subscribers: set[Subscriber] = set()

    def subscribe(manager: Manager, session: Session, subscriber: Subscriber) -> None:
        subscribers.add(subscriber)
        threading.Thread(target=pan, args=(*session.request.size, subscriber), daemon=True).start()

    def pan(width: int, height: int, subscriber: Subscriber) -> None:
        wide, started = np.array(Image.open(PHOTO).resize((width + PAN_PIXELS, height))), time.monotonic()
        for first in itertools.takewhile(lambda _: subscriber in subscribers, itertools.count(0, 4)):
            lefts = [abs(2 * frame % (2 * PAN_PIXELS) - PAN_PIXELS) for frame in range(first, first + 4)]
            frames = np.stack([wide[:, left : left + width] for left in lefts])
            subscriber(FramesDecoded(0, first, frames, np.eye(4), Sample(), 0, 0, 0))
            time.sleep(max(0, started + first / FPS - time.monotonic()))

    Manager.subscribe = subscribe  # type: ignore[assignment, method-assign]
    Manager.unsubscribe = lambda manager, session, subscriber: subscribers.discard(subscriber)  # type: ignore[assignment, method-assign]


class Load(NamedTuple):
    cores: float
    loop_cores: float  # the event loop's part, which is all that grows with the watchers. The encoders' part is noisy
    memory_mb: float
    megabits_per_s: float  # for one watcher


def load_of(server: Any, session_id: str, kinds: list[str], seconds: float) -> Load:
    front_end = psutil.Process(server.process.pid)

    def totals() -> np.ndarray:
        (loop,) = (thread for thread in front_end.threads() if thread.id == front_end.pid)
        return np.array([cpu_time(front_end), loop.user_time + loop.system_time, sum(received)])

    with readers(server, session_id, kinds) if kinds else nullcontext([]) as received:
        time.sleep(2)
        before = totals()
        time.sleep(seconds)
        cores, loop_cores, bytes_per_s = (totals() - before) / seconds
        return Load(cores, loop_cores, front_end.memory_info().rss / 1e6, 8e-6 * bytes_per_s / max(1, len(kinds)))


def cost(folder: Path, seconds: float, watchers: int, size: str) -> bool:
    command = [sys.executable, os.path.abspath(__file__), "--as-server"]
    with (
        Server(folder, command=command, model=QUICK, max_size=size, max_streams=1) as server,
        server.stream(size=size, lockstep=True) as viewer,
    ):
        session_id = viewer.until("video.start")["session_id"]
        firsts_ms = {format: first_picture_ms(server, session_id, format) for format in ("m4s", "jpeg")}
        print("the first watcher's first picture:", *(f"{name} {ms:.0f} ms" for name, ms in firsts_ms.items()))
        idle = load_of(server, session_id, [], seconds)
        for kind in KINDS:
            one, many = (load_of(server, session_id, [kind] * count, seconds) for count in (1, 1 + watchers))
            print(
                f"{kind}: the first {one.cores - idle.cores:.1%} of a core and {one.megabits_per_s:.1f} Mbit/s; "
                f"each of {watchers} more {(many.loop_cores - one.loop_cores) / watchers:.3%}, "
                f"{1000 * (many.memory_mb - one.memory_mb) / watchers:.0f} kB and {many.megabits_per_s:.1f} Mbit/s"
            )
    return max(firsts_ms.values()) < 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("question", choices=["crowd", "cost"])
    parser.add_argument("--seconds", type=float, help="for each phase")
    parser.add_argument("--watchers", type=int, default=100)
    parser.add_argument("--stalled", type=int, default=10, help="of the crowd")
    parser.add_argument("--size", default="832x480", help="for the cost")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.question == "crowd":
            passed = crowd(Path(folder, "data"), args.seconds or 30, args.watchers, args.stalled)
        else:
            passed = cost(Path(folder, "data"), args.seconds or 8, args.watchers, args.size)
    print(f"{'PASS' if passed else 'FAIL'}: {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    sys.exit(not passed)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--as-server"]:
        show_photograph()
        del sys.argv[1]
        cli.main()
    else:
        main()
