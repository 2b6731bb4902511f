"""Walks in the player: saved, opened, rewound, reloaded, and kept through the server's faults."""

import os
import signal
import subprocess

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.harness import WORLDREEL, Server
from tests.player.driver import decoded
from tests.proxy import Proxy
from worldreel.server.video.h264 import to_yuv

pytestmark = pytest.mark.slow


def differences(frames, others):
    """Of each frame, in levels."""
    count = min(len(frames), len(others))
    return np.abs(frames[:count].astype(int) - others[:count]).mean(axis=(1, 2, 3))


def test_a_walk_that_went_back_is_saved_made_again_by_generate_and_opened(player, tmp_path):
    page = player.page
    page.get_by_label("Seed").fill("1")
    player.start()
    page.keyboard.down("ArrowLeft")
    player.until(lambda: player.position() > 6)
    _, left = decoded(player.save())
    page.keyboard.up("ArrowLeft")
    page.keyboard.down("ArrowRight")  # and it stays down
    player.press("Back 5 s")
    turn = player.until(lambda: player.got("video.start")[1:])[0]["first_frame"]
    assert 12 < turn < player.said("session.start")[1]["at"] * 4
    player.play_on(0.5)
    page.get_by_label("Prompt").fill("a walk at night")
    page.keyboard.press("Enter")
    expect(page.locator("#caption")).to_have_text("a walk at night")
    page.keyboard.down("w")
    player.play_on(1)
    player.press("Stop")
    _, played = decoded(player.save())
    assert differences(played, left)[:turn].max() == 0 and differences(played, left)[turn + 4 :].min() > 8

    walk = tmp_path / "saved.walk"
    walk.write_bytes(player.save("Save walk").read_bytes())
    command = [*WORLDREEL, "generate", "--model=demo", "--device=cpu", f"--walk={walk}", "--out=again.npy"]
    subprocess.run(command, check=True, cwd=tmp_path)
    # The player's frames went through H.264, which keeps a quarter of the colour samples.
    again = np.stack([to_yuv(frame, 0).to_ndarray(format="rgb24") for frame in np.load(tmp_path / "again.npy")])
    assert len(again) >= len(played) and differences(again, played).max() < 4

    player.pick("notes.walk", b"not a walk", "Open walk")
    expect(player.error).to_contain_text("The walk")
    player.pick("saved.walk", walk.read_bytes(), "Open walk")
    player.play_on()
    assert player.got("video.start")[-1]["first_frame"] == len(again)
    expect(page.locator("#caption")).to_have_text("a walk at night")
    assert differences(decoded(player.save())[1], again[-1:])[0] < 15  # a step on from where it ended


def test_a_reload_offers_the_unsaved_walk_again(player):
    player.start()
    player.play_on(1)
    _, before = decoded(player.save())
    player.page.reload()
    expect(player.status).to_have_text("Your last walk is still here")
    _, after = decoded(player.save())
    assert len(after) >= len(before) and differences(after, before).max() == 0
    assert player.save("Save walk").stat().st_size
    player.press("Continue")
    player.play_on(0.5)
    taken_up = player.got("video.start")[-1]["first_frame"]
    times, whole = decoded(player.save())
    assert 16 <= taken_up < len(whole) and times == [index / 16 for index in range(len(whole))]
    assert differences(whole, after)[:taken_up].max() == 0


def test_the_world_outlives_its_ranks_and_its_server(open_player, tmp_path):
    def serve():
        return Server(tmp_path / "data", model="demo", max_streams=1, wait=False)

    with serve() as server, Proxy(server.url) as proxy:
        player = open_player(proxy.url, key=None)
        player.start()
        os.kill(server.rank_pids()[0], signal.SIGKILL)
        expect(player.status).to_have_text("The model is restarting. Your world is kept.")
        player.play_on()
        assert "restoring" in [message["reason"] for message in player.got("session.waiting")]

        server.process.terminate()
        expect(player.status).to_have_text("The server is restarting. Reconnecting…")
        server.process.wait()
        with serve() as server:
            proxy.target = server.url
            first, resumed = player.until(lambda: player.got("video.start")[1:] and player.got("video.start"))
            assert resumed["resumed"] and resumed["session_id"] == first["session_id"]
            player.play_on()
            player.press("Stop")
    numbers = [part["first_frame"] for part in player.got("video.chunk_metadata")]
    assert numbers[1:] == list(range(1, numbers[-1] + 1, 4))
