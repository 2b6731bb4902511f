"""What a fleet needs, as real programs on loopback: PostgreSQL, an S3 server (SeaweedFS) and a load balancer."""

import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import psycopg
from obstore.exceptions import BaseError
from obstore.store import S3Store

from tests.harness import wait_for

PROGRAMS = "haproxy", "initdb", "postgres", "weed"
PASSWORD, ACCESS_KEY, SECRET_KEY = "the-database-password", "the-access-key", "the-secret-key"


class Service:
    """A program with a folder and ports of its own, which keeps them when it is stopped and started again."""

    user = None
    stop_signal = signal.SIGKILL

    def __init__(self):
        self._resources = ExitStack()
        self.folder = Path(self._resources.enter_context(tempfile.TemporaryDirectory(prefix="worldreel-")))
        self.log_file = self.folder / "log"
        self.port, self.process = self.free_port(), None

    def free_port(self):
        """It stays bound, so that no other socket is given it while the program is stopped."""
        holder = self._resources.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return holder.getsockname()[1]

    def start(self):
        with self.log_file.open("a") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log, user=self.user, cwd=self.folder)
        wait_for(self._ready, 120, self.command[0])

    def stop(self):
        self.process.send_signal(self.stop_signal)
        self.process.wait()

    def _ready(self):
        assert self.process.poll() is None, self.log_file.read_text()
        return self.answers()

    def __enter__(self):
        self._resources.callback(lambda: self.process and self.stop())
        try:
            self.start()
        except BaseException:
            self._resources.close()
            raise
        return self

    def __exit__(self, *exception):
        self._resources.close()


class PostgreSQL(Service):
    user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
    stop_signal = signal.SIGQUIT  # as in a crash: its next start replays its log

    def __init__(self):
        super().__init__()
        (self.folder / "password").write_text(PASSWORD)
        if self.user:
            shutil.chown(self.folder, self.user)
        setup = ["initdb", "data", "--username=worldreel", "--pwfile=password", "--auth=scram-sha-256", "--no-sync"]
        subprocess.run([*setup, "--encoding=UTF8"], user=self.user, cwd=self.folder, check=True, capture_output=True)
        self.command = ["postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]

    def url(self, name="postgres", port=None):
        return f"postgresql://worldreel:{PASSWORD}@127.0.0.1:{port or self.port}/{name}"

    def new_database(self):
        name = f"fleet_{secrets.token_hex(4)}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return name

    def answers(self):
        with suppress(psycopg.OperationalError), psycopg.connect(self.url()):
            return True


class S3(Service):
    def __init__(self):
        super().__init__()
        keys = {"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}
        identity = {"name": "worldreel", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        ports = {f"{part}.port": self.free_port() for part in ("master", "volume", "filer")} | {"s3.port": self.port}
        ports |= {f"{name}.grpc": self.free_port() for name in ports} | {"s3.port.iceberg": 0}
        self.command = [
            *("weed", "server", "-s3", "-s3.config=s3.json", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
            *(
                "-master.telemetry=false",
                "-master.peers=none",
                "-master.volumeSizeLimitMB=1024",
                "-volume.max=100",
            ),
            *("-volume.minFreeSpace=0", "-s3.localSocket=s3.socket", "-filer.localSocket=filer.socket"),
            *(f"-{name}={port}" for name, port in ports.items()),
        ]
        self.url = f"http://127.0.0.1:{self.port}"

    def variables(self, url=None):
        """What a replica needs in its environment. `url` is that of a proxy in front of this server."""
        return {
            "AWS_ENDPOINT_URL": url or self.url,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        }

    def objects(self, prefix=None):
        """The bucket `worldreel`, which SeaweedFS makes at the first write."""
        keys = {"access_key_id": ACCESS_KEY, "secret_access_key": SECRET_KEY}
        options = {"client_options": {"allow_http": True}, "retry_config": {"max_retries": 0}}
        return S3Store("worldreel", prefix=prefix, endpoint=self.url, **keys, **options)

    def answers(self):
        with suppress(BaseError, OSError):
            for _ in range(2):  # SeaweedFS holds the second write until it has made all its volumes
                self.objects().put("probe", bytes(4096))
            return self.objects().get("probe").bytes()


class Balancer(Service):
    """HAProxy, which gives each request to the next replica that is ready, and knows nothing else of them."""

    CONFIG = """
        global
            maxconn 1000
        defaults
            mode http
            timeout connect 5s
            timeout client 120s
            timeout server 20s
            timeout tunnel 1h
            timeout check 3s
        listen fleet
            bind 127.0.0.1:{port}
            balance roundrobin
            option httpchk GET /ready
            option redispatch 1
            default-server check inter 500ms fall 1 rise 1
    """

    def __init__(self, replicas):
        super().__init__()
        self.replica_ports = [self.free_port() for _ in range(replicas)]
        servers = [f"server replica-{port} 127.0.0.1:{port}\n" for port in self.replica_ports]
        (self.folder / "haproxy.cfg").write_text(self.CONFIG.format(port=self.port) + "".join(servers))
        self.command = ["haproxy", "-db", "-f", "haproxy.cfg"]
        self.url = f"http://127.0.0.1:{self.port}"

    def answers(self):
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/health", trust_env=False)
