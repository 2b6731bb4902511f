"""The player in real Chromium, against a real server, through a relay that can cut the connection."""

import base64
import json
import os
import shutil
import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit

import av
import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.harness import IMAGE, Server, wait_for
from worldreel.engine.checkpoints.find import DEMO
from worldreel.server.live.pacing import Pacer, PacingOptions
from worldreel.server.video.live import make_encoder

KEY = "open-sesame"
HTML = '<img src=x onerror="window.hacked=1"><b>snow</b>'
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
PICTURE = """video => {
    const canvas = document.createElement("canvas");
    canvas.getContext("2d").drawImage(video, 0, 0);
    return canvas.toDataURL();
}"""
expect.set_options(timeout=60_000)


class Relay:
    """Forwards a loopback port to the server. While it is down, connections are reset."""

    def __init__(self, url):
        self.target = ("127.0.0.1", urlsplit(url).port)
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        self.sockets, self.down = [], False
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with suppress(OSError):
            while client := self.listener.accept()[0]:
                if self.down:
                    client.close()
                    continue
                upstream = socket.create_connection(self.target)
                self.sockets += [client, upstream]
                for pair in ((client, upstream), (upstream, client)):
                    threading.Thread(target=self.pump, args=pair, daemon=True).start()

    def pump(self, source, sink):
        with suppress(OSError):
            while data := source.recv(2**16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def cut(self):
        self.down = True
        for end in self.sockets:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.sockets.append(self.listener)
        self.cut()
        for end in self.sockets:
            end.close()


class Player:
    """A page, and every message that has crossed its WebSockets."""

    def __init__(self, page, url):
        self.page, self.sent, self.received, self.addresses, self.faults = page, [], [], [], []
        self.status, self.error, self.video = page.get_by_role("status"), page.locator("#error"), page.locator("video")
        page.on("websocket", self.listen)
        page.on("request", lambda request: self.addresses.append(request.url))
        page.on("pageerror", lambda error: self.faults.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and self.faults.append(line.text))
        page.goto(url)

    def listen(self, connection):
        connection.on("framesent", lambda data: self.sent.append(json.loads(data)))
        connection.on("framereceived", lambda data: isinstance(data, str) and self.received.append(json.loads(data)))

    def got(self, kind):
        return [message for message in self.received if message["type"] == kind]

    def events(self):
        return [message["interaction"]["event"] for message in self.sent if message["type"] == "session.interaction"]

    def keys_sent(self):
        cameras = [event["multi_modal_data"]["camera"] for event in self.events() if "multi_modal_data" in event]
        return ["".join(camera["data"]["actions"]) for camera in cameras]

    def until(self, condition):
        return wait_for(lambda: self.page.wait_for_timeout(1) or condition(), 60)  # the call lets events through

    def position(self):
        return self.video.evaluate("video => video.currentTime")

    def press(self, name):
        self.page.get_by_role("button", name=name).click()

    def unlock(self, key=KEY):
        self.page.get_by_label("API key").fill(key)
        self.press("Unlock")

    def start(self):
        self.press("Start")
        self.until(lambda: self.position() > 0)

    def save(self):
        with self.page.expect_download() as download:
            self.press("Save video")
        return download.value.path()


def decoded(path):
    with av.open(str(path)) as file:
        frames = list(file.decode(video=0))
    return [frame.time for frame in frames], np.stack([frame.to_ndarray(format="rgb24") for frame in frames])


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the player's tests need Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*QUIET, "--disable-gpu"])


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("player") / "data"
    with Server(folder, model="demo", api_key=KEY, max_streams=1, peak_tflops=0.1) as server:
        yield server


@pytest.fixture
def relay(server):
    relay = Relay(server.url)
    yield relay
    relay.close()


@pytest.fixture
def open_player(browser):
    players = []

    def open_player(url, **options):
        players.append(Player(browser.new_page(**options), url))
        return players[-1]

    yield open_player
    for player in players:
        player.page.goto("about:blank")  # leaving the page gives its slot back
        player.page.close()
        assert player.faults == []


def test_walk_drop_the_connection_resume_and_save(open_player, relay):
    player = open_player(relay.url)
    page, chunk = player.page, player.page.locator("#chunk")
    player.unlock()
    player.start()  # with the model's own image, prompt and size
    picture, shown_chunk = player.video.evaluate(PICTURE), chunk.inner_text()
    page.keyboard.down("w")
    expect(page.locator("#latency")).to_contain_text(" s")
    assert player.video.evaluate(PICTURE) != picture
    assert chunk.inner_text() != shown_chunk

    relay.cut()
    expect(player.status).to_contain_text("Reconnecting")
    page.keyboard.down("ArrowLeft")  # nobody hears this one
    relay.down = False
    player.until(lambda: player.keys_sent() == ["w", "jw"])
    turn = [message["interaction"]["event_id"] for message in player.sent if "interaction" in message][-1]
    player.until(lambda: turn in player.got("video.chunk_metadata")[-1]["active_event_ids"])
    first, resumed = player.got("video.start")
    assert resumed["resumed"] and resumed["session_id"] == first["session_id"]
    after = player.got("video.chunk_metadata")[-1]
    player.until(lambda: player.position() > after["ledger"]["first_frame"] / 16)
    expect(player.status).to_contain_text("Live")

    player.press("Stop")
    row = player.got("video.chunk_metadata")[int(chunk.inner_text().removeprefix("chunk "))]["ledger"]
    assert page.locator("#kv").evaluate("bar => bar.value") == row["kv_length"] / first["kv_window"]
    assert page.locator("#dit-flops td").first.inner_text() == f"{row['flops']['nominal']['dit'] / 1e9:.1f} G"
    assert page.locator("#vae-mfu td").last.inner_text() == f"{row['mfu']['vae']['executed']:.1%}"

    times, frames = decoded(path := player.save())
    assert frames.shape[1:3] == (first["height"], first["width"])
    assert len(frames) >= after["ledger"]["first_frame"] + 12
    assert times == [index / 16 for index in range(len(frames))]
    duration = player.video.evaluate(
        """async (video, bytes) => {
            video.src = URL.createObjectURL(new Blob([new Uint8Array(bytes)]));
            await new Promise((resolve, reject) => Object.assign(video, {onloadeddata: resolve, onerror: reject}));
            return video.duration;
        }""",
        list(path.read_bytes()),
    )
    assert duration == len(frames) / 16
    assert all(address.removeprefix("blob:").startswith(relay.url) for address in player.addresses)


def test_a_prompt_stays_text_and_typing_does_not_steer(open_player, server):
    player = open_player(server.url, has_touch=True, viewport={"width": 360, "height": 740})
    page, caption = player.page, player.page.locator("#caption")
    player.unlock()
    player.press("snow")
    page.get_by_label("Prompt").fill(HTML)
    page.get_by_label("Size").fill("48x32")
    player.start()
    expect(caption).to_have_text(HTML)
    assert page.locator("#caption *").count() == 0
    expect(page.get_by_label("Warnings")).to_contain_text("not 48x32")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    sent_image = base64.b64decode(player.sent[0]["image_reference"]["image_url"].partition(",")[2])
    assert sent_image == next((DEMO / "images").glob("*snow*")).read_bytes()

    page.keyboard.down("d")
    page.get_by_label("Prompt").fill("")
    page.keyboard.up("d")
    page.keyboard.type("<i>was</i>")
    page.keyboard.press("Enter")
    expect(caption).to_have_text("<i>was</i>")  # only once the server has applied it
    assert page.locator("#caption *").count() == 0 and page.evaluate("window.hacked") is None

    page.dispatch_event("body", "keydown", {"code": "KeyW", "key": "z"})  # a French keyboard
    page.evaluate("dispatchEvent(new Event('blur'))")
    page.get_by_label("Look up").tap()
    player.until(lambda: len(player.keys_sent()) >= 6)
    assert player.keys_sent() == ["d", "", "w", "", "i", ""]


def test_a_wrong_key_bad_input_and_the_queue_are_explained(open_player, server):
    player = open_player(server.url)
    page = player.page
    player.unlock("wröng ключ")
    expect(player.error).to_have_text("The server did not accept that API key.")
    player.unlock()
    page.get_by_label("Size").fill("48x32")
    with page.expect_file_chooser() as chooser:
        player.press("Your image")
    chooser.value.set_files({"name": "notes.png", "mimeType": "image/png", "buffer": b"not a picture"})
    player.press("Start")
    expect(player.error).to_contain_text("The image cannot be used: not a JPEG")

    page.evaluate(
        """bytes => {
            const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File([new Uint8Array(bytes)], "dropped.png"));
            document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
        }""",
        list(IMAGE),
    )
    with server.stream(size="48x32") as occupant:
        occupant.chunk()
        player.press("Start")
        expect(player.status).to_have_text("Every slot is in use. You are number 1 in the queue.")
    expect(player.status).to_contain_text("Live")
    expect(player.error).to_be_hidden()


def test_a_long_recording_keeps_its_latest_part_playable(open_player, server, tmp_path):
    shades = np.arange(0, 240, 2, dtype=np.uint8)
    frames = np.broadcast_to(shades[:, None, None, None], (120, 64, 96, 3))
    payloads = []
    for first in (0, 60):  # the second encoder is a resume
        encoder = make_encoder("m4s", 96, 64, 16, first_frame=first)
        payloads += [list(encoder.encode(frames[at : at + 12]).data) for at in range(first, first + 60, 12)]
    limit = sum(map(len, payloads)) * 4 // 5
    saved = open_player(server.url).page.evaluate(
        """async ([payloads, limit]) => {
            const recording = new (await import("./player/recording.js")).Recording(limit);
            for (const payload of payloads) recording.add(new Uint8Array(payload));
            return [...new Uint8Array(await recording.toBlob().arrayBuffer())];
        }""",
        [payloads, limit],
    )
    (tmp_path / "saved.mp4").write_bytes(bytes(saved))
    times, kept = decoded(tmp_path / "saved.mp4")
    assert len(saved) <= limit and 60 < len(kept) < 120
    assert times == [index / 16 for index in range(len(kept))]
    assert np.abs(kept.mean(axis=(1, 2, 3)) - shades[-len(kept) :]).max() < 4


@pytest.mark.parametrize("cost_s", [0.02, 0.4, 0.74, 3])
def test_playhead_reports_release_one_chunk_at_a_time_and_just_in_time(open_player, server, cost_s):
    """The player's pacing against the server's, on a made-up clock."""
    page = open_player(server.url).page
    viewer = page.evaluate_handle(
        """async () => ({pacing: new (await import("./player/pacing.js")).Pacing(0.75), now: 0, position: 0})"""
    )
    play_until_the_next_chunk = """(viewer, [end, cost]) => {
        const pass = (seconds) => {
            viewer.now += seconds;
            viewer.position = Math.min(end, viewer.position + seconds * viewer.pacing.rate);
        };
        viewer.pacing.arrived(viewer.now);
        let report;
        while ((report = viewer.pacing.report(viewer.position, end, viewer.now)) === null) pass(0.02);
        pass(cost);
        return [report, end - viewer.position, viewer.pacing.rate];
    }"""
    pacer = Pacer(16, by_clock=False, options=PacingOptions(**viewer.evaluate("viewer => viewer.pacing.options")))
    pacer.made(9)
    for _ in range(12):
        report_s, left_s, rate = viewer.evaluate(play_until_the_next_chunk, [pacer.made_s, cost_s])
        pacer.played(report_s)
        assert pacer.delay(12, cost_s) == 0
        pacer.made(12)
        assert pacer.delay(12, cost_s) is None
    assert left_s < 0.2 and (left_s > 0.1 or cost_s > 0.75)
    assert rate == pytest.approx(min(1, 0.75 / cost_s))
