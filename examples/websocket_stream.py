"""Steer a live stream over a plain WebSocket: python examples/websocket_stream.py photo.jpg [SERVER_URL] [SIZE]"""

import base64
import json
import os
import sys
from pathlib import Path

from websockets.sync.client import connect

image, url, size = [*sys.argv[1:], None, None][:3]
address = (url or "http://127.0.0.1:8000").replace("http", "ws", 1) + "/v1/realtime/video"
headers = {"Authorization": f"Bearer {os.environ.get('WORLDREEL_API_KEY', 'none')}"}
image_url = "data:image/jpeg;base64," + base64.b64encode(Path(image).read_bytes()).decode()
start = {"prompt": "A slow walk along a lake", "image_reference": {"image_url": image_url}, "size": size}
KEYS_AFTER_CHUNK = {0: ["w"], 2: ["w", "l"]}

with connect(address, additional_headers=headers, max_size=None) as socket, open("stream.mp4", "wb") as video:

    def send(kind, **fields):
        socket.send(json.dumps({"type": kind, **fields}))

    send("session.start", **start)  # without num_frames, it runs until it is stopped
    for message in socket:
        if isinstance(message, bytes):
            video.write(message)  # the binary messages, end to end, are a playable file
            continue
        message = json.loads(message)
        if message["type"] == "error":
            sys.exit(message["message"])
        if message["type"] == "video.chunk_metadata":
            index = message["generation_chunk_index"]
            print(
                f"chunk {index}: {message['num_frames']} frames, denoised in {message['ledger']['denoise_ms']:.0f} ms"
            )
            if index in KEYS_AFTER_CHUNK:
                camera = {"mode": "keys", "data": {"actions": KEYS_AFTER_CHUNK[index]}}
                send("session.interaction", interaction={"event": {"multi_modal_data": {"camera": camera}}})
            if index == 4:
                send("session.stop")
