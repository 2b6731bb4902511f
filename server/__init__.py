"""HTTP and WebSocket routes, scheduling, video encoding and metrics. Holds no model."""
