"""The player on a line that is slow, drops or goes silent."""

import io

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

pytestmark = pytest.mark.slow

RECORD_STATUS = """status => {
    window.statuses = [];
    new MutationObserver(() => statuses.push(status.textContent)).observe(status, {childList: true});
}"""
HIDE = """() => {
    const [request, waiting] = [requestAnimationFrame, []];
    window.requestAnimationFrame = (callback) => waiting.push(callback);
    window.showAgain = () => waiting.forEach((window.requestAnimationFrame = request));
}"""
SHOW_CHUNK = """async ([start, chunk]) => {
    const ledger = new (await import("./player/ledger.js")).Ledger();
    ledger.begin(start);
    ledger.addChunk(chunk);
}"""


@pytest.mark.long
def test_a_large_photo_on_a_slow_uplink_starts_with_progress_and_a_word_on_repainting(player, proxy):
    photo = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (1200, 1200, 3), np.uint8)).save(photo, "PNG")
    assert photo.tell() > 4e6
    proxy.upload_bits_per_s, proxy.delay_s = 3e6, 0.025
    player.pick("photo.png", photo.getvalue())
    expect(player.notes).to_contain_text("will repaint your picture")
    player.status.evaluate(RECORD_STATUS)
    player.start()
    shares = [int(words[-3:-1]) for words in player.page.evaluate("statuses") if words.startswith("Uploading")]
    assert len(shares) > 50 and shares[:-1] == sorted(shares[:-1])
    assert b"".join(player.uploaded) == photo.getvalue()
    expect(player.notes).to_contain_text("Your picture arrived whole")


def test_the_line_drops_again_just_as_a_resume_is_answered(player, proxy):
    player.start()
    lost = []

    def cut_the_answer(data):
        if b'"video.start"' in data and not lost:
            lost.append(data)
            proxy.cut()
            proxy.down = False

    proxy.watch = cut_the_answer
    proxy.cut()
    proxy.down = False
    first, resumed = player.until(lambda: player.got("video.start")[1:] and player.got("video.start"))
    assert lost and resumed["session_id"] == first["session_id"]
    player.play_on()


def test_a_line_that_goes_silent_in_play_is_not_called_live_and_is_replaced(player, proxy):
    player.start()
    proxy.silent = True
    expect(player.status).to_have_text("Waiting for the next frames…")
    proxy.silent = False  # for new connections
    first, resumed = player.until(lambda: player.got("video.start")[1:] and player.got("video.start"))
    assert resumed["session_id"] == first["session_id"]
    player.play_on()


@pytest.mark.parametrize("last_words", [b'"ticket"', b"Switching Protocols", b"session.upload"])
def test_a_line_that_goes_silent_before_the_start_ends_in_a_message(player, proxy, last_words):
    expect(player.button("Start")).to_be_enabled()
    player.page.clock.install()
    heard = []

    def go_silent(data):
        heard.append(data)
        proxy.silent = proxy.silent or last_words in data

    proxy.watch = go_silent
    player.page.locator("#size").fill("1x1")  # so that no stream is left behind, whatever gets through
    player.press("Start")
    player.until(lambda: proxy.silent)
    player.page.clock.run_for(16_000)
    expect(player.error).to_contain_text("ry again")
    expect(player.button("Start")).to_be_visible()


def test_stop_while_reconnecting_then_start_does_not_queue_behind_itself(player, proxy):
    player.start()
    proxy.cut()
    expect(player.status).to_contain_text("Reconnecting")
    player.press("Stop")
    proxy.down = False
    player.start()  # the server would keep the only slot for longer than this waits
    first, second = player.got("video.start")
    assert not second["resumed"] and second["session_id"] != first["session_id"]


@pytest.mark.long
def test_the_margin_covers_a_long_line_and_the_latency_agrees_with_the_metrics(player, proxy, server):
    def counted():
        return np.array([server.metric(f"key_to_frame_seconds_{part}", until="displayed") for part in ("sum", "count")])

    page = player.page
    proxy.delay_s, proxy.jitter_s = 0.1, 0.005
    with server.stream() as occupant:
        occupant.chunk()
        player.press("Start")
        expect(player.status).to_have_text("Every slot is in use. You are number 1 in the queue.")
        page.keyboard.down("w")  # its time would be that of the queue
    player.until(lambda: any(message["events"] for message in player.got("video.chunk_metadata")))
    player.play_on(1)
    expect(page.locator("#latency")).to_have_text("–")  # noqa: RUF001
    before = counted()
    for count, action in enumerate([page.keyboard.up, page.keyboard.down] * 2, start=1):
        action("w")
        expect(page.locator("#events")).to_have_text(f"mean of {count}")
    player.until(lambda: (counted() - before)[1] == 4)
    shown_ms = float(page.locator("#latency").inner_text().removesuffix(" ms").replace(",", ""))
    assert shown_ms == pytest.approx(1000 * (counted() - before)[0] / 4, rel=0.1)
    assert player.said("session.playback")[-1]["margin_seconds"] > 0.2

    player.press("Stop")
    with server.stream() as occupant:
        occupant.chunk()
        player.press("Start")
        expect(player.status).to_contain_text("in the queue")
        assert not any(letter.isdigit() for letter in page.locator("#ledger").inner_text())  # none of the last walk's


def test_the_ledger_counts_neither_a_hidden_tab_nor_the_cache_write_twice(player):
    page = player.page
    player.start()
    # A browser without a window never hides a tab, so this does what hiding does: the page is not drawn.
    page.evaluate(HIDE)
    page.keyboard.down("w")
    player.until(lambda: player.motions())
    page.wait_for_timeout(1500)
    page.evaluate("showAgain()")
    player.play_on(0.5)
    expect(page.locator("#events")).to_have_text("")
    page.keyboard.up("w")
    expect(page.locator("#events")).to_have_text("mean of 1")
    player.press("Stop")

    start, chunk = player.got("video.start")[0], player.chunks()[-1]
    chunk["ledger"] |= {"queue_ms": 50, "cache_write_ms": 40}
    for idle_s, queue in ((0, "10 ms"), (0.03, "40 ms"), (0.2, "50 ms")):
        chunk["pacing"]["wait_seconds"] = idle_s
        page.evaluate(SHOW_CHUNK, [start, chunk])
        assert page.locator("#stages [data-stage=queue_ms] dd").inner_text() == queue
