import hashlib
import json
import re
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

FIRST = "1" * 40


class Handler(BaseHTTPRequestHandler):
    """Serves a folder with Range, at plain paths and at the hub's."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server, path = self.server, unquote(urlsplit(self.path).path)
        server.requests.append((self.command, path, self.headers.get("Authorization")))
        server.before_reply(path)
        if time.monotonic() < server.busy_until:
            return self.reply(429, b"", {"Retry-After": 1})
        commit = next((commit for commit in server.commits if f"/{commit[:7]}" in path), [*server.commits][-1])
        root = server.commits[commit]
        if match := re.fullmatch(r"/api/models/([^/]+/[^/]+)(/tree/.*|/revision/.*)?", path):
            return self.describe_repository(root, commit, match[1], match[2] or "")
        path = re.sub(r"/resolve/[^/]+", "", path)
        file = root / path.lstrip("/")
        if not file.is_file():
            return self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})
        if server.redirect:
            return self.reply(302, b"", {"Location": server.redirect + path})
        data = file.read_bytes()
        headers = {"ETag": f'"{hashlib.sha1(data).hexdigest()}"', "X-Repo-Commit": commit}
        if not (server.ranges and (match := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")))):
            return self.reply(200, data, headers)
        start, end = int(match[1]), min(int(match[2]), len(data) - 1)
        self.reply(206, data[start : end + 1], {**headers, "Content-Range": f"bytes {start}-{end}/{len(data)}"})

    do_HEAD = do_GET

    def describe_repository(self, root, commit, repository, rest):
        folder = root / repository
        if not folder.is_dir():
            return self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        files = {file.relative_to(folder).as_posix(): file for file in folder.rglob("*") if file.is_file()}
        answer = {"id": repository, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        if rest.startswith("/tree/"):
            answer = [
                {
                    "type": "file",
                    "path": name,
                    "size": file.stat().st_size,
                    "oid": hashlib.sha1(file.read_bytes()).hexdigest(),
                }
                for name, file in files.items()
            ]
        self.reply(200, json.dumps(answer).encode(), {})

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            if len(body) > self.server.cut_after:
                body, self.close_connection = body[: self.server.cut_after], True
            self.server.sent += len(body)
            self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """A model's default base is on the hub, and no test may go there."""
    resolve = socket.getaddrinfo

    def guarded(host, *args, **kwargs):
        if host != "127.0.0.1":
            pytest.fail(f"tried to reach {host}")
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)


@pytest.fixture
def serve():
    """Starts loopback file servers, which count what they send."""
    servers = []

    def start(root, ranges=True, redirect=None, cut_after=1 << 40):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        vars(server).update(root=root, ranges=ranges, redirect=redirect, cut_after=cut_after, sent=0, requests=[])
        vars(server).update(commits={FIRST: root}, before_reply=lambda path: None, busy_until=0)
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.handle_error = lambda *args: None  # a client that hangs up
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def hub(serve, tmp_path, monkeypatch):
    """A stand-in for the hub, whose repositories are the folders `hub.root / OWNER / NAME`.

    The last of `hub.commits`, each a folder like the root, is `main`.
    """
    server = serve(tmp_path / "hub")
    server.root.mkdir()
    for name, value in {"HF_ENDPOINT": server.url, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_TOKEN": "test"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    # The library read the environment when it was imported.
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    return server
