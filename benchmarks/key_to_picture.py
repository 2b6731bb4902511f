"""How long after a key goes down does the picture move, and does it ever stall?

    python benchmarks/key_to_picture.py [CASE ...] [--seconds N]

Chromium plays the demo model on the real page, upscaled and without instant look. A script compares each frame, as it
is drawn, with the one before. Arrow keys go down at times that are spread evenly over a chunk, so that a few dozen
presses give a steady median. A stall is a frame that stays for more than twice its time. All take ten minutes.
The goals, on loopback, are 400 ms with the player's chunks, and 80 ms above the floor with default ones.
"""

import argparse
import math
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from playwright.sync_api import Browser, Page, Route, expect

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.browsers import INSECURE_HOST, chromium
from tests.harness import Server
from tests.proxy import Proxy

KEY = "benchmark"  # without a key, a local server refuses a page of another name
FRAME_MS = 1000 / 16
WARM_UP_S = 8  # until the KV window is full
GOLDEN_RATIO = (1 + 5**0.5) / 2  # its multiples stay evenly spread, even if the playhead drifts


class Case(NamedTuple):
    words: str
    seconds: float
    default_chunks: bool = False
    delay_ms: float = 0  # each way
    jitter_ms: float = 0
    insecure: bool = False
    upscaled: bool = True


CASES = {
    "local": Case("The player's chunks, on loopback", 120),
    "small": Case("The player's chunks, on loopback, without upscaling", 120, upscaled=False),
    "proxy": Case("The player's chunks, with 50 to 70 ms there and back", 120, delay_ms=25, jitter_ms=10),
    "default": Case("Default chunks, on loopback", 120, default_chunks=True),
    "http": Case("The player's chunks, on a page that is not secure (Media Source)", 30, insecure=True),
}

WATCH = """
window.watched = {frames: [], keys: [], margins: []};
addEventListener("keydown", (event) => watched.keys.push(event.timeStamp), true);
const {drawImage} = CanvasRenderingContext2D.prototype, {send} = WebSocket.prototype;
const STEP = 7; // a sample is enough, and takes less of the cores from the server
let before = null;
CanvasRenderingContext2D.prototype.drawImage = function (source, ...place) {
    drawImage.call(this, source, ...place);
    const {data} = this.getImageData(0, 0, this.canvas.width, this.canvas.height);
    let change = 0;
    if (before) for (let at = 0; at < data.length; at += STEP) change += STEP * Math.abs(data[at] - before[at]);
    watched.frames.push([performance.now(), change / (0.75 * data.length)]);
    before = data;
};
WebSocket.prototype.send = function (message) {
    if (message.includes?.("margin_seconds")) watched.margins.push(1000 * JSON.parse(message).margin_seconds);
    send.call(this, message);
};
"""


def withhold(case: Case, route: Route) -> None:
    """The page asks for what /v1/models offers, so this takes out what the case does without."""
    response = route.fetch(url=route.request.url.replace(INSECURE_HOST, "127.0.0.1"))  # only the browser knows it
    models = response.json()
    for model in models.get("data", ()):  # before the key is given, there is only an error
        if case.default_chunks:
            model["play_chunk_frames"] = None
        if not case.upscaled:
            model["upscale_factors"] = [1]
    route.fulfill(response=response, json=models)


def play(page: Page, chunk_s: float, seconds: float) -> dict[str, Any]:
    """Turns left and right by turns. Returns what the page saw."""
    page.get_by_role("button", name="Start").click()
    expect(page.get_by_role("status")).to_contain_text("Live", timeout=60_000)
    time.sleep(WARM_UP_S)
    page.evaluate("watched.frames = []; watched.margins = []")
    hold_s = 1.5 if chunk_s > 0.5 else 0.75
    period_s = hold_s + 1.5  # whole chunks, with time for the picture to come to rest
    presses = int(seconds / period_s)
    started = time.monotonic()
    for press in range(presses):
        time.sleep(max(0, started + 1 + press * period_s + chunk_s * (press * GOLDEN_RATIO % 1) - time.monotonic()))
        key = "ArrowLeft" if press % 2 else "ArrowRight"
        page.keyboard.down(key)
        time.sleep(hold_s)
        page.keyboard.up(key)
    time.sleep(max(1.5, started + seconds - time.monotonic()))
    return page.evaluate("({...watched, now: performance.now()})")


def levels(frames: list[list[float]]) -> tuple[float, float]:
    """By how much a frame changes when still, and in a turn. Keys are down for a third to a half of the time."""
    sixths = statistics.quantiles([change for _, change in frames], n=6)
    return sixths[0], sixths[-1]


def latency(frames: list[list[float]], key: float, next_key: float) -> float:
    """A still world shimmers, so the picture moves from the first of two frames that change more like a turn's.

    Each press is judged by its own frames, because a turn changes plain scenery less than rich scenery.
    """
    own = [[at, change] for at, change in frames if key < at < next_key]
    threshold = statistics.mean(levels(own))
    moving = (at for (at, change), (_, next_change) in pairwise(own) if min(change, next_change) > threshold)
    return next(moving, math.inf) - key


def latencies(frames: list[list[float]], keys: list[float]) -> tuple[list[float], str]:
    found = [latency(frames, key, next_key) for key, next_key in pairwise([*keys, math.inf])]
    still, turning = levels(frames)
    doubt = "" if turning > 2 * still else ". THESE ARE TOO CLOSE FOR THE TIMES TO BE TRUSTED"
    return found, f"a frame changes by {still:.1f} levels when still, and by {turning:.1f} in a turn{doubt}"


def counters(server: Server) -> list[float]:
    shown = [server.metric(f"key_to_frame_seconds_{part}", until="displayed") for part in ("sum", "count")]
    return [*shown, server.metric("missed_deadlines_total")]


def measure(browser: Browser, server: Server, case: Case) -> None:
    model = server.http.get("/v1/models").json()["data"][0]
    chunk_ms = 4 * FRAME_MS * model["chunk_frames" if case.default_chunks else "play_chunk_frames"]
    with Proxy(server.url, case.delay_ms / 1000, case.jitter_ms / 1000) as proxy:
        page = browser.new_page()
        page.add_init_script(WATCH)
        page.route("**/v1/models", lambda route: withhold(case, route))
        url = proxy.url if case.delay_ms else server.url
        page.goto((url.replace("127.0.0.1", INSECURE_HOST) if case.insecure else url) + "/?reproject=0")
        page.get_by_label("API key").fill(KEY)
        page.get_by_role("button", name="Unlock").click()
        page.get_by_label("Seed").fill("1")
        before = counters(server)
        watched = play(page, chunk_ms / 1000, case.seconds)
        page.get_by_role("button", name="Stop").click()
        total_s, events, late = (after - earlier for after, earlier in zip(counters(server), before, strict=True))
        lines = {
            name: [line.split("\n") for line in page.locator(f"#{name} > div").all_inner_texts()]
            for name in ("parts", "stages")
        }
        own = page.locator("#latency").inner_text()
        page.close()

    found, contrast = latencies(watched["frames"], watched["keys"])
    stays = [later - at for at, later in pairwise([*(at for at, _ in watched["frames"]), watched["now"]])]
    median, deciles = statistics.median(found), statistics.quantiles(found, n=10)
    parts = {name: float(ms.removesuffix(" ms").replace(",", "")) for name, ms in lines["parts"]}
    floor = chunk_ms / 2 + parts["Denoise"] + parts["Decode"]
    print(f"\n{case.words}: {sum(stays) / 1000:.0f} s, chunks of {chunk_ms:.0f} ms")
    print(f"  Key to picture: median {median:.0f} ms of {len(found)}")
    print(f"    a tenth under {deciles[0]:.0f} ms, a tenth over {deciles[-1]:.0f} ms; {contrast}")
    print(f"  Floor: {floor:.0f} ms (half a chunk, denoising and one decode), so {median - floor:.0f} ms above it")
    print(f"  Stalls: {sum(stay > 2 * FRAME_MS for stay in stays)}; the longest stay of a frame: {max(stays):.0f} ms")
    print(f"  Chunks that the server made late, with those of the warm-up: {late:.0f}")
    print(f"  Mean until an event's first frame: {own} in the player, {1000 * total_s / events:.0f} ms in /metrics")
    print("    " + "; ".join(" ".join(line) for line in lines["parts"]))
    print(f"    of the last, the player's margin for the line: median {statistics.median(watched['margins']):.0f} ms")
    print("  The last chunk: " + "; ".join(" ".join(line) for line in lines["stages"]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; all by default")
    parser.add_argument("--seconds", type=float, help="of play in each case, at least 10")
    options = parser.parse_args()
    cases = [CASES[name] for name in options.cases or CASES]
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(Path(folder) / "data", model="demo", api_key=KEY, max_streams=1) as server,
        chromium() as browser,
    ):
        for case in cases:
            measure(browser, server, case._replace(seconds=options.seconds or case.seconds))


if __name__ == "__main__":
    main()
