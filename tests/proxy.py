"""A loopback TCP proxy that stands for a bad line: it cuts, goes silent, delays and throttles."""

import queue
import random
import socket
import threading
import time
from contextlib import suppress
from urllib.parse import urlsplit


class Proxy:
    """Forwards a free loopback port to the server at `url`. Its attributes may be changed at any time."""

    def __init__(self, url, delay_s=0.0, jitter_s=0.0):
        self.target = url
        self.delay_s, self.jitter_s = delay_s, jitter_s  # each way; the jitter adds from nothing to this much
        self.upload_bits_per_s = float("inf")
        self.down = False  # new connections are closed at once
        self.silent = False  # connections stay open, but any that carries a byte now never carries another
        self.watch = lambda data: None  # sees what the server sends, in time to cut the line or to silence it
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets, self._random = [], random.Random(0)
        self._spawn(self._accept)

    def cut(self):
        """Break every connection, and refuse new ones until `down` is cleared."""
        self.down = True
        for end in self._sockets:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._sockets.append(self._listener)
        self.cut()
        for end in self._sockets:
            end.close()

    @staticmethod
    def _spawn(job, *arguments):
        def run():
            with suppress(OSError):
                job(*arguments)

        threading.Thread(target=run, daemon=True).start()

    def _accept(self):
        while client := self._listener.accept()[0]:
            try:
                if self.down:
                    raise ConnectionRefusedError
                server = socket.create_connection(("127.0.0.1", urlsplit(self.target).port))
            except OSError:
                client.close()
                continue
            self._sockets += [client, server]
            dead = threading.Event()
            for source, sink in ((client, server), (server, client)):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                line = queue.SimpleQueue()
                self._spawn(self._read, source, line, dead, source is client)
                self._spawn(self._write, sink, line)

    def _read(self, source, line, dead, upload):
        with suppress(OSError):
            while data := source.recv(2**14):
                if upload:
                    time.sleep(8 * len(data) / self.upload_bits_per_s)
                else:
                    self.watch(data)
                if self.silent:
                    dead.set()
                if not dead.is_set():
                    line.put((time.monotonic() + self.delay_s + self._random.uniform(0, self.jitter_s), data))
        line.put((0, None if dead.is_set() else b""))

    @staticmethod
    def _write(sink, line):
        """Bytes keep their order, so a late packet holds up those behind it."""
        while True:
            due, data = line.get()
            time.sleep(max(0, due - time.monotonic()))
            if not data:
                break
            sink.sendall(data)
        if data is not None:
            sink.shutdown(socket.SHUT_WR)
