"""Real replicas that share a database and a bucket, behind a round-robin balancer. Benchmarks use these too."""

import copy
import os
import signal
from contextlib import ExitStack, contextmanager

import httpx
import psycopg
from psycopg.rows import namedtuple_row

from tests.harness import QUICK, Server
from tests.services import Balancer

KEY = "the-key-of-the-fleet"


class Fleet:
    """`replicas` has the latest server in each of the balancer's places, and `front` is a client of the balancer."""

    def __init__(self, folder, postgresql, s3, size, store_url=None, **options):
        """`store_url` is that of a proxy in front of the S3 server. Other keywords become each replica's flags."""
        self.folder, self.postgresql, self.s3 = folder, postgresql, s3
        self.name = postgresql.new_database()
        self.replicas, self.started = [None] * size, []
        self._options = {"model": QUICK, "api_key": KEY, "drain_timeout": 240} | options
        self._variables = s3.variables(store_url) | {"WORLDREEL_STORE": f"s3://worldreel/{self.name}"}

    def __enter__(self):
        with ExitStack() as self._resources:
            self._balancer = self._resources.enter_context(Balancer(len(self.replicas)))
            self._resources.callback(lambda: [replica.close() for replica in self.started])
            for replica in [self.start(place, wait=False) for place in range(len(self.replicas))]:
                replica.wait_ready()
            self.front = front = copy.copy(self.replicas[0])
            front.url = self._balancer.url
            front.http = httpx.Client(base_url=front.url, headers=front.headers, timeout=120, trust_env=False)
            self._resources.enter_context(front.http)
            self._resources = self._resources.pop_all()
        return self

    def __exit__(self, *exception):
        self._resources.close()

    def start(self, place, **options):
        """Each has a new data folder, so that it knows only what the database and the bucket tell it."""
        folder, port = self.folder / f"replica-{len(self.started)}", self._balancer.replica_ports[place]
        database = f"{self.postgresql.url(self.name)}?application_name={folder.name}"
        variables = self._variables | {"WORLDREEL_DATABASE": database}
        prefix = ["env", *(f"{name}={value}" for name, value in variables.items())]
        self.replicas[place] = replica = Server(folder, prefix=prefix, port=port, **self._options | options)
        self.started.append(replica)
        return replica

    @property
    def logs(self):
        return "".join(replica.log for replica in self.started)

    def query(self, statement, *parameters):
        with psycopg.connect(self.postgresql.url(self.name), row_factory=namedtuple_row) as connection:
            cursor = connection.execute(statement, parameters or None)
            return cursor.fetchall() if cursor.description else None

    def row(self, session_id):
        return self.query("SELECT * FROM sessions WHERE id = %s", session_id)[0]

    def owner(self, session_id):
        """The replica that has a session, if one does."""
        found = self.query(
            "SELECT url FROM replicas JOIN sessions ON owner = replicas.id AND sessions.id = %s", session_id
        )
        return next((replica for replica in self.replicas for row in found if replica.url == row.url), None)

    def objects(self, folder):
        """When each object under this folder of the bucket was last written, by its key."""
        return {entry["path"]: entry["last_modified"] for entry in self.s3.objects(self.name).list(folder).collect()}


@contextmanager
def frozen(replica):
    os.kill(replica.process.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(replica.process.pid, signal.SIGCONT)
