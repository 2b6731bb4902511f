"""Walks in the player: saved, opened, rewound, reloaded, and kept through the server's faults."""

import os
import signal
import subprocess

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.harness import WORLDREEL, Server, wait_for
from tests.player.driver import Player, decoded, example_page
from tests.proxy import Proxy
from worldreel.server.video.h264 import to_yuv

pytestmark = pytest.mark.slow


def differences(frames, others):
    """Of each frame, in levels."""
    count = min(len(frames), len(others))
    return np.abs(frames[:count].astype(np.int16) - others[:count]).mean(axis=(1, 2, 3))


@pytest.mark.long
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
    player.enter_prompt("a walk at night")
    expect(page.locator("#caption")).to_have_text("a walk at night")
    page.keyboard.down("w")
    player.play_on(1)
    player.press("Stop")
    _, played = decoded(player.save())
    assert differences(played, left)[:turn].max() == 0 and differences(played, left)[turn + 4 :].min() > 8

    walk = tmp_path / "saved.walk"
    walk.write_bytes(player.save("Save walk").read_bytes())
    command = [*WORLDREEL, "generate", "--model=demo", "--device=cpu", f"--walk={walk}", "--upscale=4"]
    subprocess.run([*command, "--out=again.npy"], check=True, cwd=tmp_path)
    # The player's frames went through H.264, which keeps a quarter of the colour samples.
    again = np.stack([to_yuv(frame, 0).to_ndarray(format="rgb24") for frame in np.load(tmp_path / "again.npy")])
    assert len(again) >= len(played) and differences(again, played).max() < 4

    saved = walk.read_bytes()
    for content, words in (
        (b"not a walk", "The walk cannot be used: this is not a walk file."),
        (saved[: len(saved) // 2], "The walk cannot be used: the file is cut short."),
        (saved[:2000] + bytes(100) + saved[2100:], "The walk is damaged, or is not a walk file."),
    ):
        player.pick("notes.walk", content, "Open walk")
        expect(player.error).to_have_text(words)
        expect(player.button("Continue")).to_be_visible()
    player.pick("saved.walk", walk.read_bytes(), "Open walk")
    player.play_on()
    assert player.got("video.start")[-1]["first_frame"] == len(again)
    expect(page.locator("#caption")).to_have_text("a walk at night")
    assert differences(decoded(player.save())[1], again[-1:])[0] < 15  # a step on from where it ended
    expect(page.get_by_label("Seed")).to_have_value("")
    player.press("Earlier walk")
    expect(page.get_by_label("Seed")).to_have_value("1")
    assert (decoded(player.save())[1] == played).all()


def test_what_the_page_shows_is_what_plays_and_no_walk_is_dropped(player):
    page, chosen = player.page, player.page.locator("#images [aria-pressed=true]")
    player.start()
    player.play_on(0.5)
    player.press("Stop")
    _, before = decoded(player.save())
    going_on = player.next_start(lambda: player.enter_prompt("at night"))
    assert going_on["prompt"] == "at night" and going_on["first_frame"] > 4
    player.play_on()
    assert differences(decoded(player.save())[1], before)[: going_on["first_frame"]].max() == 0

    rewound = player.next_start(lambda: player.press("Back 5 s"))
    assert rewound["prompt"] == "a walk through the hills"
    expect(player.prompt).to_have_value(rewound["prompt"])
    player.play_on()
    player.press("Stop")
    player.prompt.fill("at sunset")
    assert player.next_start(lambda: player.press("Continue"))["prompt"] == "at sunset"
    player.play_on()
    player.press("Stop")
    first_id, (_, first) = page.locator("#session").inner_text(), decoded(player.save())

    player.press("snow.png")
    expect(page.locator("canvas")).to_be_hidden()
    expect(player.button("Continue")).to_be_hidden()
    player.prompt.fill("a second walk")
    player.start()
    player.press("Stop")
    player.start()
    player.press("Earlier walk: at sunset")
    expect(player.prompt).to_have_value("at sunset")
    expect(chosen).to_have_attribute("title", "1-noon.png")
    expect(player.button("Earlier walk: a second walk")).to_have_count(2)
    assert (decoded(player.save())[1] == first).all()
    player.next_start(lambda: player.press("Continue"))
    assert player.said("session.start")[-1]["walk"] == first_id


def test_a_rewind_that_fails_costs_nothing_and_two_in_a_row_keep_the_slot(player, proxy, server):
    player.start()
    player.play_on(1)
    proxy.cut()
    expect(player.status).to_contain_text("Reconnecting")
    player.press("Save walk")
    expect(player.error).to_contain_text("cannot be reached")
    proxy.down = False
    expect(player.error).to_be_hidden()

    proxy.cut()
    expect(player.status).to_contain_text("Reconnecting")
    seen = 16 * player.position()
    player.press("Back 5 s")
    expect(player.error).to_contain_text("cannot be reached")
    proxy.down = False
    assert player.next_start(lambda: player.press("Continue"))["first_frame"] > seen - 5
    player.play_on()

    with server.stream() as waiting:
        waiting.until("session.queued")
        proxy.delay_s = 0.2  # so that the second rewind comes after the first was sent, and before its answer
        starts = len(player.said("session.start"))
        player.press("Back 5 s")
        player.until(lambda: player.said("session.start")[starts:])
        player.page.evaluate("document.getElementById('back').click()")
        player.until(lambda: player.said("session.start")[starts + 1 :])
        proxy.delay_s = 0
        player.play_on()
        assert player.got("session.queued") == []


def test_a_duplicated_tab_leaves_the_first_one_its_video(open_player, context, server):
    first = open_player(server.url, context=context)
    first.start()
    first.press("Stop")
    _, video = decoded(first.save())
    with first.page.expect_popup() as popup:  # like a duplicate, it starts with a copy of the first's sessionStorage
        first.page.evaluate("open(location.href)")
    second = Player(popup.value)
    expect(second.status).to_have_text("Your last walk is still here")
    second.press("Back 5 s")
    expect(second.status).to_contain_text("Live")
    second.press("Stop")
    second.press("Start")
    expect(second.button("Earlier walk")).to_be_visible()
    second.page.goto("about:blank")
    first.page.reload()
    expect(first.status).to_have_text("Your last walk is still here")
    assert np.array_equal(decoded(first.save())[1], video)


@pytest.mark.long
def test_a_restart_under_a_queued_viewer_a_new_origin_and_an_expired_walk(open_player, context, site, tmp_path):
    """These share a test because each needs a server of its own to be replaced."""

    def serve(**options):
        return Server(tmp_path / "data", model="demo", max_streams=1, wait=False, **options)

    with serve() as server, Proxy(server.url) as proxy:
        queued = open_player(proxy.url, key=None, context=context)  # which also puts its files in the cache
        example = site(example_page(proxy.url, key=None))
        embedded = open_player(example, key=None, context=context)
        expect(embedded.status).to_contain_text(f"Start it with --allow-origins {example.rpartition('/')[0]}")
        with server.stream(lockstep=True) as occupant:
            occupant.until("video.start")
            queued.press("Start")
            expect(queued.status).to_contain_text("number 1 in the queue")
            server.process.terminate()
            expect(queued.status).to_contain_text("Reconnecting")
        server.process.wait()

        with serve(allow_origins="*", walk_ttl=1) as server:
            proxy.target = server.url
            queued.play_on()
            queued.press("Stop")
            embedded.page.reload()
            embedded.play_on()

            walk = f"/v1/sessions/{queued.got('video.start')[0]['session_id']}/walk"
            wait_for(lambda: server.http.get(walk).status_code == 404)
            queued.page.reload()
            expect(queued.status).to_contain_text("expired")
            expect(queued.button("Continue")).to_be_hidden()
            assert len(decoded(queued.save())[1]) > 1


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
