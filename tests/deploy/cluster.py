"""Fixtures for two real replicas behind the cluster's HAProxy configuration, with a stand-in for its DNS."""

import copy
import socketserver
import threading
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from tests.harness import Server, wait_for

CONFIG = Path(__file__).parents[2] / "deploy/router/haproxy.cfg"
KEY, NAMES = "the-key", ["worldreel-0", "worldreel-1"]


class Resolver(socketserver.BaseRequestHandler):
    """The pods that exist are at 127.0.0.1."""

    def handle(self):
        query, sender = self.request
        question = query[12 : query.index(0, 12) + 5]
        exists = question[1 : 1 + question[0]].decode() in NAMES
        answers = exists and question[-4:-2] == b"\0\1"  # an A record
        header = query[:2] + bytes([0x85, 0x80 if exists else 0x83, 0, 1, 0, answers, 0, 0, 0, 0])
        sender.sendto(
            header + question + answers * bytes.fromhex("c00c00010001000000050004 7f000001"), self.client_address
        )


@pytest.fixture(scope="module")
def replicas(tool, tmp_path_factory):
    tool("haproxy")
    folder = tmp_path_factory.mktemp("replicas")
    with ExitStack() as stack:
        servers = {n: stack.enter_context(Server(folder / n, wait=False, replica=n, api_key=KEY)) for n in NAMES}
        for server in servers.values():
            server.wait_ready()
        yield servers


@pytest.fixture(scope="module")
def router(tool, start, address, replicas, tmp_path_factory):
    """The harness's client, aimed at the router. It keeps no cookies."""
    with socketserver.UDPServer(("127.0.0.1", 0), Resolver) as dns:
        threading.Thread(target=dns.serve_forever, daemon=True).start()
        config = CONFIG.read_text().replace("parse-resolv-conf", f"nameserver test 127.0.0.1:{dns.server_address[1]}")
        for name, server in replicas.items():  # pods share a port, and these share an address
            config = config.replace(f"{name}.${{REPLICAS}}", f"{name}.test:{httpx.URL(server.url).port}")
        file = tmp_path_factory.mktemp("router") / "haproxy.cfg"
        file.write_text(config)
        start([tool("haproxy"), "-db", "-dW", "-f", file], env={"LISTEN": address, "REPLICAS": "test:8000"})

        client = copy.copy(replicas[NAMES[0]])
        client.url = f"http://{address}"
        transport = httpx.HTTPTransport(retries=6)
        with httpx.Client(base_url=client.url, headers=client.headers, timeout=60, transport=transport) as client.http:
            client.http.cookies.jar.extract_cookies = lambda response, request: None
            wait_for(lambda: takers(client) == set(NAMES), 30)
            yield client
        dns.shutdown()


def replica_of(name):
    return name.partition(".")[2]


def takers(router):
    """The replicas that get new work."""
    responses = [router.http.post("/v1/realtime/tickets") for _ in range(4)]
    return {replica_of(response.json()["ticket"]) for response in responses if response.is_success}
