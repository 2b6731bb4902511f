"""The player's page as a test uses it."""

import json

import av
import numpy as np
from playwright.sync_api import expect

from tests.harness import wait_for

KEY = "open-sesame"
expect.set_options(timeout=60_000)


class Player:
    """A page, and every message that has crossed its WebSockets."""

    def __init__(self, page):
        self.page, self.sent, self.uploaded, self.received, self.addresses, self.faults = page, [], [], [], [], []
        self.status, self.error, self.notes = page.get_by_role("status"), page.locator("#error"), page.locator("#notes")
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

    def until(self, condition):
        return wait_for(lambda: self.page.wait_for_timeout(1) or condition(), 60)  # the call lets events through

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


def decoded(path):
    with av.open(str(path)) as file:
        frames = list(file.decode(video=0))
    return [frame.time for frame in frames], np.stack([frame.to_ndarray(format="rgb24") for frame in frames])
