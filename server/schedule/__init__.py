"""The server's side of the manager: whether it takes more work, its events on the event loop, and the metrics."""
