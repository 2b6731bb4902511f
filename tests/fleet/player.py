"""A viewer that plays as the page does: by its own playhead, with random input, resuming whenever it must."""

import json
import random
import time
from contextlib import suppress

from websockets.exceptions import ConnectionClosed, InvalidHandshake

PASSING = "shutting_down", "queue_full", "storage_unavailable"
REPORT_S, PATIENCE_S, RETRY_S = 0.1, 5, 0.1
PROMPT_EVERY = 6  # chunks after the last acknowledgement, so that no prompt replaces one that is still waiting
FPS = 16


class Player:
    def __init__(self, front, **fields):
        self._front, self._random = front, random.Random(fields["seed"])
        pacing = {"mode": "just_in_time", "idle_timeout_s": 600}
        self._fields = {"format": "raw", "delivery": "latent_frame", "streaming_pacing": pacing} | fields
        self.start, self.frames, self.chunks = None, [], 0
        self.prompts = []  # those that were acknowledged
        self.stalls = []  # how long the picture stood still, each time that it did
        self.resumes = 0
        self.gives_up = False  # set it to end `play` at once
        self._unanswered, self._answered_at, self._runs_dry_at = None, 0, None

    def play(self, enough):
        """Until `enough()`, and until the latest prompt has had time to show."""
        while not self.gives_up:
            with suppress(OSError, ConnectionClosed, InvalidHandshake), self._front.connect(open_timeout=5) as socket:
                self._socket = socket
                if self._play_on_socket(enough):
                    return self._send("session.stop")
            time.sleep(RETRY_S)

    def _play_on_socket(self, enough):
        if self.start is None:
            self._send("session.start", resumable=True, **self._fields)
        else:
            token = self.start["resume_token"]
            self._send("session.resume", resume_token=token, keep_token=True, received_frames=len(self.frames))
        for message in self._messages():
            match message["type"]:
                case "video.start":
                    self._started(message)
                # An error with the prompt's id says that it is known, so only its acknowledgement was lost.
                case "session.interaction.queued" | "error" if message.get("event_id", "") == self._unanswered:
                    assert message.get("code") in (None, "event_id_conflict"), message
                    self.prompts.append(self._unanswered)
                    self._unanswered, self._answered_at = None, self.chunks
                case "video.chunk_metadata":
                    self._show(message, self._socket.recv(PATIENCE_S))
                    if message["ends_chunk"] and self._after_chunk(enough):
                        return True
                case "error":
                    assert message["code"] in PASSING, message
                    return False
        return False

    def _messages(self):
        """They end when the socket has been silent for too long."""
        heard_at = reported_at = time.monotonic()
        while (now := time.monotonic()) < heard_at + PATIENCE_S and not self.gives_up:
            if self._runs_dry_at is not None and now > reported_at + REPORT_S:
                reported_at, buffered_s = now, max(0, self._runs_dry_at - now)
                self._send("session.playback", position_seconds=max(0, len(self.frames) / FPS - buffered_s))
                self._send("session.ping")
            with suppress(TimeoutError):
                text, heard_at = self._socket.recv(REPORT_S / 2), time.monotonic()
                yield json.loads(text)

    def _started(self, message):
        assert message["first_frame"] == len(self.frames), (message, len(self.frames))
        self.resumes += self.start is not None
        self.start = message
        if self._unanswered is not None:
            self._send_prompt()

    def _show(self, metadata, data):
        assert metadata["first_frame"] == len(self.frames)
        size, now = len(data) // metadata["num_frames"], time.monotonic()
        self.frames += [data[at : at + size] for at in range(0, len(data), size)]
        if self._runs_dry_at is not None and now > self._runs_dry_at:
            self.stalls.append(now - self._runs_dry_at)
        self._runs_dry_at = max(now, self._runs_dry_at or now) + metadata["num_frames"] / FPS

    def _after_chunk(self, enough):
        """Give the next input, or say that it is time to stop."""
        self.chunks += 1
        if self._unanswered is None and self.chunks >= self._answered_at + PROMPT_EVERY:
            if enough():
                return True
            self._unanswered = f"scene {len(self.prompts)}"
            self._send_prompt()
        camera = {"mode": "keys", "data": {"actions": [self._random.choice("wad"), self._random.choice("jl")]}}
        self._send("session.interaction", interaction={"event": {"multi_modal_data": {"camera": camera}}})
        return False

    def _send_prompt(self):
        prompt = self._unanswered
        self._send("session.interaction", interaction={"event_id": prompt, "event": {"prompt": prompt}})

    def _send(self, kind, **fields):
        self._socket.send(json.dumps({"type": kind, **fields}))
