"""Instant look, judged by the pixels of the canvas. benchmarks/look.py has its times."""

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.player import views
from tests.player.driver import decoded

pytestmark = pytest.mark.slow


def wait_for_the_video(player):
    """Until the server has been asked for no turn in two seconds of video."""
    while True:
        asked = len(player.motions())
        player.play_on(2)
        if len(player.motions()) == asked:
            return


@pytest.mark.long
def test_a_look_shows_before_the_server_hears_of_it_and_stays_while_the_video_catches_up(player, proxy):
    page, turn = player.page, np.array([-14, 0])
    page.get_by_label("Seed").fill("1")
    player.start()
    views.take_mouse(page)
    views.watch(page)
    proxy.cut()  # so what was sent for this look is lost, too
    views.move_mouse(page, *turn)
    expect(player.status).to_contain_text("Reconnecting")
    expect(page.locator("#look-latency")).to_contain_text(" ms")
    at_once = page.evaluate("watched.views.length")
    page.wait_for_function(f"() => watched.views.length > {at_once}")
    proxy.down = False
    wait_for_the_video(player)
    watched = views.take(page)
    headings = watched.headings()
    assert np.abs(headings[at_once] - turn).max() < 0.5
    assert watched.pictures[at_once].max(axis=-1).min() > 30  # the uncovered edge is not black
    assert np.linalg.norm(headings[-1] - turn) < 1 and views.swing_back(headings, turn) < 1

    views.watch(page)
    proxy.cut()
    views.move_mouse(page, 80, 0)
    page.wait_for_function("() => watched.views.at(-1)[0] > watched.inputs.at(-1) + 50")
    half_a_picture = np.degrees(np.arctan(48 / 64))
    assert views.take(page).headings()[-1][0] == pytest.approx(half_a_picture, abs=2)
    page.evaluate("document.exitPointerLock()")
    _, saved = decoded(player.save())
    last = saved[-1].reshape(views.HEIGHT, 4, views.WIDTH, 4, 3).mean(axis=(1, 3))  # at the model's own size
    assert np.linalg.norm(views.heading(watched.pictures[0], last, turn) - turn) < 2  # as made, and caught up
    player.next_start(lambda: setattr(proxy, "down", False))


def test_the_switch_decides_whether_the_page_or_the_server_turns_for_a_held_key(player):
    page = player.page
    player.start()
    page.keyboard.down("ArrowRight")
    player.until(lambda: player.motions() and set(player.motions()[-1]) == {"look"})
    page.get_by_label("Instant look").uncheck()
    player.until(lambda: player.motions()[-1] == {"yaw": 1})
    assert page.url.endswith("/?reproject=0")
    page.get_by_label("Instant look").check()
    player.until(lambda: set(player.motions()[-1]) == {"look"})


@pytest.mark.long
def test_a_look_stays_while_walking_too(player):
    page, turn = player.page, np.array([20, 0])
    page.get_by_label("Seed").fill("2")
    player.press("night.png")
    player.start()
    views.take_mouse(page)
    page.keyboard.down("w")
    player.play_on(1)
    views.watch(page)
    views.move_mouse(page, *turn)
    wait_for_the_video(player)
    first, *_, last = views.take(page).pictures
    assert np.linalg.norm(views.heading(first[: views.HORIZON], last, turn) - turn) < 3  # the poses alone miss by 8
