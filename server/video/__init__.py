"""From uint8 frames (T, H, W, 3) to what a client plays: MP4 files (`mp4`) and live payloads (`live`)."""
