"""How long /health takes while a benchmark loads the server."""

import multiprocessing
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from multiprocessing.connection import Connection


@contextmanager
def health_delays(url: str, every_s: float) -> Iterator[list[float]]:
    """Milliseconds, filled in at the end. The probe is a process, so that the clients' threads do not delay it."""
    pipe, other_end = multiprocessing.Pipe()
    arguments = url.removeprefix("http://"), every_s, other_end
    multiprocessing.get_context("spawn").Process(target=_probe, args=arguments, daemon=True).start()
    delays_ms: list[float] = pipe.recv()
    yield delays_ms
    pipe.send("stop")
    delays_ms += pipe.recv()


def _probe(address: str, every_s: float, pipe: Connection) -> None:
    delays_ms: list[float] = []
    pipe.send(delays_ms)
    while not pipe.poll(every_s):
        started = time.monotonic()
        try:
            with closing(HTTPConnection(address, timeout=10)) as connection:
                connection.request("GET", "/health")
                answered = connection.getresponse().status == 200
        except OSError:
            answered = False
        delays_ms.append(1000 * (time.monotonic() - started) if answered else float("inf"))
    pipe.send(delays_ms)
