"""The listening socket, and the gate that every request passes."""
