"""A walk in Chromium from Start to Save, and the player's parts that count and keep."""

import av
import numpy as np
import pytest
from playwright.sync_api import expect

from tests.player.driver import decoded
from worldreel.server.video.live import make_encoder


@pytest.mark.slow
def test_walk_drop_the_connection_resume_and_save(plain_player, proxy, server):
    player, page = plain_player, plain_player.page
    player.start()  # with the model's own image, prompt and size
    picture = player.picture()
    page.keyboard.down("w")
    expect(page.locator("#latency")).to_contain_text(" ms")
    assert player.picture() != picture

    proxy.cut()
    expect(player.status).to_contain_text("Reconnecting")
    page.keyboard.down("ArrowLeft")  # nobody hears this one
    proxy.down = False
    player.until(lambda: player.motions() == [{"forward": 1}, {"forward": 1, "yaw": -1}])
    turn = player.said("session.interaction")[-1]["interaction"]["event_id"]
    player.until(lambda: turn in player.chunks()[-1]["active_event_ids"])
    first, resumed = player.got("video.start")
    assert resumed["resumed"] and resumed["session_id"] == first["session_id"]
    assert first["preset"]["chunk_frames"] == 1  # as the demo declares
    assert (first["width"], first["height"], first["upscale"]) == (384, 256, 4)
    player.play_on()

    player.press("Stop")
    index = int(page.locator("#chunk").inner_text().removeprefix("chunk "))
    rows = server.http.get(f"/v1/sessions/{page.locator('#session').inner_text()}/ledger").json()["data"]
    assert page.locator("#kv").evaluate("bar => bar.value") == rows[index]["kv_length"] / first["kv_window"]
    row = rows[int(page.locator("#work").inner_text().removeprefix("chunk ").partition(",")[0])]
    nominal = row["nominal"]["dit"]["flops_per_chunk_all_ranks"]
    assert page.locator("#dit-flops td").first.inner_text() in (f"{nominal / 1e6:.1f} M", f"{nominal / 1e9:.1f} G")
    for part in ("dit", "vae"):
        assert page.locator(f"#{part}-mfu td").last.inner_text() == f"{row['mfu'][part]['executed']:.1%}"

    times, frames = decoded(path := player.save())
    assert frames.shape[1:3] == (first["height"], first["width"])
    assert len(frames) > resumed["first_frame"] + 4
    assert times == [index / 16 for index in range(len(frames))]
    with av.open(str(path)) as file:  # from the header alone
        assert (file.streams.video[0].frames, file.duration) == (len(frames), len(frames) * 1e6 / 16)
    assert b"moof" not in path.read_bytes()[:2000]
    duration = page.evaluate(
        """async (bytes) => {
            const video = document.createElement("video");
            video.src = URL.createObjectURL(new Blob([new Uint8Array(bytes)]));
            await new Promise((resolve, reject) => Object.assign(video, {onloadeddata: resolve, onerror: reject}));
            return video.duration;
        }""",
        list(path.read_bytes()),
    )
    assert duration == len(frames) / 16
    assert all(address.removeprefix("blob:").startswith(proxy.url) for address in player.addresses)


@pytest.fixture(scope="module")
def page(browser, server):
    page = browser.new_page()
    page.goto(f"{server.url}/health")  # any page of the server's origin can import its modules
    return page


def test_a_recording_keeps_the_latest_part_of_the_way_that_was_taken(page, tmp_path):
    def payloads(first, shades):
        encoder = make_encoder("m4s", 96, 64, 16, first_frame=first)
        frames = np.broadcast_to(shades.astype(np.uint8)[:, None, None, None], (len(shades), 64, 96, 3))
        return [list(encoder.encode(frames[at : at + 12]).data) for at in range(0, len(frames), 12)]

    shades = np.arange(0, 240, 2)
    taken = payloads(0, shades[:60]) + payloads(60, shades[60:])  # the second encoder is a resume
    left = payloads(60, np.full(12, 255))
    limit = sum(map(len, taken)) * 4 // 5
    saved, reloaded = page.evaluate(
        """async ([payloads, limit]) => {
            const {Recording} = await import("./player/recording.js");
            const shelf = new (await import("./player/shelf.js")).Shelf();
            const recording = new Recording(shelf, limit);
            for (const payload of payloads) recording.add(new Uint8Array(payload));
            const bytes = async (recording) => [...new Uint8Array(await recording.toBlob().arrayBuffer())];
            return [await bytes(recording), await bytes(await Recording.from(shelf))];
        }""",
        [taken[:5] + left + taken[5:], limit],
    )
    assert len(saved) <= limit
    for content, lengths in ((saved, range(61, 120)), (reloaded, range(61, 121))):
        (tmp_path / "saved.mp4").write_bytes(bytes(content))
        times, kept = decoded(tmp_path / "saved.mp4")
        assert len(kept) in lengths and times == [index / 16 for index in range(len(kept))]
        assert np.abs(kept.mean(axis=(1, 2, 3)) - shades[-len(kept) :]).max() < 4


def pacing_after(page, chunks):
    """Each holds 0.25 s, and is (seconds since the last, of which idle, of which stalled, whether it was late)."""
    return page.evaluate(
        """async (chunks) => {
            const pacing = new (await import("./player/pacing.js")).Pacing();
            let now = 0;
            for (const [seconds, idle, stalled, late] of chunks) {
                pacing.pinged(0.05);
                pacing.played(seconds, (seconds - stalled) * pacing.rate);
                pacing.arrived((now += seconds), 0.25, idle, late);
            }
            return [pacing.marginS, pacing.rate];
        }""",
        chunks,
    )


def test_the_margin_follows_the_line_and_the_rate_follows_the_server(page):
    steady, stalled = [(0.25, 0.1, 0, False)] * 5, [(0.35, 0.2, 0.1, False)]
    assert pacing_after(page, steady) == [0.05, 1]
    assert pacing_after(page, steady + stalled) == pytest.approx([0.15, 1])
    assert pacing_after(page, steady + stalled + steady * 100) == pytest.approx([0.05, 1], abs=0.002)
    slow = [(1, 0, 0.75, True)] * 5  # the server's own lateness is for its own margin
    assert pacing_after(page, steady + slow) == [0.05, 0.25]
    assert pacing_after(page, slow + [(1, 0.9, 0, False)] * 5) == [0.05, 1]  # slow motion does not keep itself slow
