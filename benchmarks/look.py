"""How soon does a look show, and does the view stay where the input left it?

    python benchmarks/look.py [--round-trip-ms 0 800] [--insecure] [--hold w]

Chromium plays the demo model on the real page. The canvas is read at every refresh of the display, and its heading is
found from its pixels. Each turn is made in a new world, from rest. It takes about three minutes.
The goals are 50 ms until the view has moved, and 1 degree both for where it ends and for any swing back.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from playwright.sync_api import Page, expect

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.browsers import INSECURE_HOST, chromium
from tests.harness import Server
from tests.player import views
from tests.proxy import Proxy

KEY = "benchmark"  # without a key, a local server refuses a page of another name
KEY_DEGREES_PER_S = {"ArrowLeft": (-24, 0), "ArrowRight": (24, 0), "ArrowUp": (0, 16)}
MOUSE_TURNS = [(3, 0), (-10, 0), (20, 0), (-30, 0), (0, -12), (15, 8)]
MOVED_DEGREES = 0.25  # more than a still world shimmers
CATCH_UP_S = 3  # and three round trips


class Result(NamedTuple):
    shown_ms: float
    miss: float
    swing: float


def measure(page: Page, turn: str | tuple[int, int], seed: int, round_trip_s: float, held: str | None) -> Result:
    page.get_by_label("Seed").fill(str(seed))
    page.locator("#choices button").nth(seed % 4).click()
    page.get_by_role("button", name="Start").click()
    expect(page.get_by_role("status")).to_contain_text("Live", timeout=60_000)
    views.take_mouse(page)
    if held:
        page.keyboard.down(held)
    time.sleep(1.5)
    views.watch(page)
    if isinstance(turn, str):
        page.keyboard.press(turn, delay=800)
    else:
        views.move_mouse(page, *turn, steps=5 if turn == (3, 0) else 10)
    time.sleep(CATCH_UP_S + 3 * round_trip_s)
    watched = views.take(page)
    if held:
        page.keyboard.up(held)
    page.evaluate("document.exitPointerLock()")
    page.get_by_role("button", name="Stop").click()

    began_ms, ended_ms = watched.inputs_ms[0], watched.inputs_ms[-1]
    held_s = (ended_ms - began_ms) / 1000
    wanted = held_s * np.array(KEY_DEGREES_PER_S[turn]) if isinstance(turn, str) else np.array(turn)
    headings = watched.headings(views.HORIZON if held else views.HEIGHT)
    moved = (np.linalg.norm(headings, axis=1) > MOVED_DEGREES) & (watched.times_ms > began_ms)
    miss = float(np.linalg.norm(headings[-1] - wanted))
    result = Result(watched.times_ms[moved][0] - began_ms, miss, views.swing_back(headings, wanted))
    print(f"  {turn!s:11} shows after {result.shown_ms:3.0f} ms, ends {miss:.1f}° off, swings back {result.swing:.1f}°")
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--round-trip-ms", type=float, nargs="+", default=[0, 800])
    parser.add_argument("--insecure", action="store_true", help="play through Media Source")
    parser.add_argument("--hold", metavar="KEY", help="walk meanwhile, and judge by what is above the horizon")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(Path(folder) / "data", model="demo", api_key=KEY, max_streams=1) as server,
        Proxy(server.url) as proxy,
        chromium() as browser,
    ):
        page = browser.new_page()
        page.goto(proxy.url.replace("127.0.0.1", INSECURE_HOST) if options.insecure else proxy.url)
        page.get_by_label("API key").fill(KEY)
        page.get_by_role("button", name="Unlock").click()
        for round_trip_ms in options.round_trip_ms:
            proxy.delay_s = round_trip_ms / 2000
            print(f"With a round trip of {round_trip_ms:.0f} ms:", flush=True)
            turns = enumerate([*MOUSE_TURNS, *KEY_DEGREES_PER_S])
            results = [measure(page, turn, seed, 2 * proxy.delay_s, options.hold) for seed, turn in turns]
            shown, misses, swings = zip(*results, strict=True)
            print(f"  Shown after a median of {statistics.median(shown):.0f} ms, and at most {max(shown):.0f} ms")
            print(f"  At most {max(misses):.1f}° off, and {max(swings):.1f}° back", flush=True)


if __name__ == "__main__":
    main()
