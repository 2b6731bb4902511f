"""A clip through the OpenAI SDK (pip install openai): python examples/openai_clip.py photo.jpg [SERVER_URL] [SIZE]"""

import os
import sys
from pathlib import Path

from openai import OpenAI

image, url, size = [*sys.argv[1:], None, None][:3]
client = OpenAI(base_url=f"{url or 'http://127.0.0.1:8000'}/v1", api_key=os.environ.get("WORLDREEL_API_KEY", "none"))

video = client.videos.create_and_poll(
    prompt="A slow walk along a lake",
    input_reference=Path(image),
    seconds="2",
    extra_body={"size": size, "seed": 1, "actions": "w*6,wl*3"},  # forward, then forward and to the right
)
if video.status != "completed":
    sys.exit(video.error.message)
client.videos.download_content(video.id).write_to_file("clip.mp4")
print(f"clip.mp4: {video.seconds} s at {video.size}")
