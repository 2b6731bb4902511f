"""What the tests of /v1/realtime/video send and read."""

import pytest
from websockets.exceptions import ConnectionClosed


def interact(viewer, event_id, event, **fields):
    viewer.send("session.interaction", interaction={"event_id": event_id, "event": event, **fields})
    return viewer.receive()


def camera(mode, **data):
    return {"multi_modal_data": {"camera": {"mode": mode, "data": data}}}


def close_code(viewer):
    with pytest.raises(ConnectionClosed) as closed:
        viewer.socket.recv(90)
    return closed.value.rcvd.code
