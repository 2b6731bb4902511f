"""Live streams, apart from any wire format: pacing, buffering and resuming."""
