"""The player's page as a test uses it."""

import json
import os
import re
from pathlib import Path

import av
import numpy as np
import pytest
from playwright.sync_api import expect

from tests.harness import wait_for

KEY = "open-sesame"
ROOT = Path(__file__).parents[2]
expect.set_options(timeout=60_000)


def need(program, name):
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"this test of the player needs {name} on PATH")


class Player:
    """A page, and every message that has crossed its WebSockets."""

    def __init__(self, page):
        self.page, self.sent, self.uploaded, self.received, self.addresses, self.faults = page, [], [], [], [], []
        self.status, self.error, self.notes = page.get_by_role("status"), page.locator("#error"), page.locator("#notes")
        self.prompt, self.caption = page.get_by_label("Prompt", exact=True), page.locator("#caption")
        page.on("websocket", self.listen)
        page.on("request", lambda request: self.addresses.append(request.url))
        page.on("pageerror", lambda error: self.faults.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and self.faults.append(line.text))

    def listen(self, connection):
        def sent(data):
            self.sent.append(json.loads(data)) if isinstance(data, str) else self.uploaded.append(data)

        connection.on("framesent", sent)
        connection.on("framereceived", lambda data: isinstance(data, str) and self.received.append(json.loads(data)))

    def got(self, kind):
        return [message for message in self.received if message["type"] == kind]

    def said(self, kind):
        return [message for message in self.sent if message["type"] == kind]

    def chunks(self):
        return [message for message in self.got("video.chunk_metadata") if message["ends_chunk"]]

    def motions(self):
        """What each camera event held, without the amounts that were 0."""
        events = [message["interaction"]["event"] for message in self.said("session.interaction")]
        cameras = [event["multi_modal_data"]["camera"] for event in events if "multi_modal_data" in event]
        return [{name: amount for name, amount in camera["data"].items() if amount} for camera in cameras]

    def prompts(self):
        events = [message["interaction"]["event"] for message in self.said("session.interaction")]
        return [event["prompt"] for event in events if "prompt" in event]

    def next_start(self, act):
        """The video.start that `act` leads to."""
        count = len(self.got("video.start"))
        act()
        return self.until(lambda: self.got("video.start")[count:])[0]

    def enter_prompt(self, text):
        self.prompt.fill(text)
        self.prompt.press("Enter")

    def until(self, condition):
        try:
            return wait_for(lambda: self.page.wait_for_timeout(1) or condition(), 60)  # the call lets events through
        except AssertionError as error:
            error.add_note(f"The page says {self.status.all_inner_texts()}, and was told {self.got('error')}")
            raise

    def picture(self):
        return self.page.locator("canvas").evaluate("canvas => canvas.toDataURL()")

    def position(self):
        return next((report["position_seconds"] for report in reversed(self.said("session.playback"))), 0)

    def play_on(self, seconds=0.25):
        """Until the playhead is this far into video that has yet to come."""
        count = len(self.got("video.chunk_metadata"))
        first = self.until(lambda: self.got("video.chunk_metadata")[count:])[0]["first_frame"]
        reports = len(self.said("session.playback"))
        self.until(lambda: self.said("session.playback")[reports:] and self.position() > first / 16 + seconds)
        expect(self.status).to_contain_text("Live")

    def button(self, name):
        return self.page.get_by_role("button", name=name)

    def press(self, name):
        self.button(name).click()

    def unlock(self, key=KEY):
        self.page.get_by_label("API key").fill(key)
        self.press("Unlock")

    def start(self):
        self.press("Start")
        self.play_on()

    def pick(self, name, content, button="Your image"):
        with self.page.expect_file_chooser() as chooser:
            self.press(button)
        chooser.value.set_files({"name": name, "mimeType": "application/octet-stream", "buffer": content})

    def save(self, button="Save video"):
        with self.page.expect_download() as download:
            self.press(button)
        return download.value.path()


def example_page(address, key=KEY):
    return _pointed_at((ROOT / "examples/embedded_player.html").read_text(), address, key)


def snippet_page(address, key=KEY):
    """The smallest page with the code from the docs."""
    snippet = re.search(r"```js\n(.*?)```", (ROOT / "docs/player.md").read_text(), re.DOTALL)[1]
    return _pointed_at(f'<canvas></canvas><script type="module">{snippet}</script>', address, key)


def _pointed_at(page, address, key):
    page = page.replace("http://127.0.0.1:8000", address)
    return page.replace("new Server()", f"new Server({{key: '{key}'}})") if key else page


def decoded(path):
    with av.open(str(path)) as file:
        frames = list(file.decode(video=0))
    return [frame.time for frame in frames], np.stack([frame.to_ndarray(format="rgb24") for frame in frames])
