"""The front end's handle on one group of ranks: it starts them, talks to them and notices when one is lost.

After a `RankError` the group is finished, because its collectives cannot be trusted again. Make a new one.
"""

import itertools
import logging
import secrets
import subprocess
import threading
from typing import TypeVar

from worldreel.engine import clock
from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.config import EngineConfig
from worldreel.engine.errors import InputError, RankError
from worldreel.engine.link.channel import Listener, PrivateFolder, tcp_endpoint
from worldreel.engine.link.messages import REPLIES, Command, Encode, Encoded, Failed, Hello, Load, Pulse, Ready, Reply
from worldreel.engine.link.process import describe_exit, end_rank, local_variables, spawn_logged_rank, spawn_rank

log = logging.getLogger("worldreel.ranks")
T = TypeVar("T", bound=Reply)

SILENCE_S = 15  # a working rank pulses twice a second
START_SILENCE_S = 180  # loading a large library stops its pulse
START_S = 3600  # the weights may come from a slow disk
WARM_UP_PATIENCE = 7  # in hang timeouts: compiling one function can take minutes
REMIND_S = 30
TEXT_PATIENCE = 10  # in hang timeouts: the text encoder may be on the host, and reports no progress
BLAME_S = 0.3  # a rank also raises when its peer dies, and then the peer is the one to name


class Ranks:
    """Use from one thread at a time. Only `interrupt` and `pids` are safe from others."""

    def __init__(self, config: EngineConfig, spec: ModelSpec) -> None:
        self.config, self.spec = config, spec
        self._remote = config.rank_address is not None
        remote = None if config.rank_address is None else tcp_endpoint(config.rank_address, config.rank_secret)
        self._folder = PrivateFolder()
        self._endpoint = remote or self._folder.endpoint
        self._listener = Listener(self._endpoint, config.rank_secret if self._remote else None)
        self._processes: list[subprocess.Popen] = []
        self._inbox: list[list[tuple[Reply, memoryview]]] = [[] for _ in range(config.ranks)]
        self._heard: dict[int, float] = {}
        self._pulses = [Pulse(progress=0)] * config.ranks
        self._raised: tuple[float, str] | None = None  # when a rank first raised, and its words
        self._advanced = clock.now()
        self._silence_limit: float = START_SILENCE_S
        self._interrupted = threading.Event()
        self.texts: dict[int | None, memoryview | None] = {}  # by ticket; None until the encoder has answered
        self._tickets, self._encoded_at = itertools.count(), 0.0

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._processes]

    def spawn(self) -> None:
        if self._remote:
            log.info("waiting for %d ranks at %s", self.config.ranks, self.config.rank_address)
            return
        spawn = spawn_logged_rank if self.config.logs_rank_output else spawn_rank
        for rank in range(self.config.ranks):
            self._processes.append(spawn(self._endpoint, local_variables(rank, self.config.ranks)))
            self._heard[rank] = clock.now()

    def load(self) -> Ready:
        """Wait until every rank has the model and is warm."""
        self._wait_for_other_machines()
        self.from_all(Hello, float("inf"))
        spec, store = (None, None) if self._remote else (self.spec, self._folder.path / "store")
        group_id, fingerprint = secrets.token_hex(8), self.spec.fingerprint
        self.send(Load(config=self.config, spec=spec, fingerprint=fingerprint, store=store, group_id=group_id))
        self._wait_for_warm_up()
        ready = self.from_all(Ready)[0]
        self._silence_limit = min(SILENCE_S, self.config.hang_timeout)
        return ready

    def _wait_for_warm_up(self) -> None:
        """Once every rank has run a layer, the weights are loaded, and a long silence means a hang."""
        self._advanced, patience = clock.now(), WARM_UP_PATIENCE * self.config.hang_timeout
        while not all(self._inbox):
            self.watch(wait_ms=100)
            warming_up, waited = all(pulse.progress for pulse in self._pulses), clock.now() - self._advanced
            if warming_up and waited > patience:
                advice = "Try --no-overlap, and then --eager. If it was only compiling, raise --hang-timeout"
                raise RankError(f"in the warm-up, {self._describe_hang(patience)}. {advice}")
            if waited > START_S:
                raise RankError(self._describe_hang(START_S))

    def _wait_for_other_machines(self) -> None:
        """They may start whenever they like."""
        remind_at = clock.now() + REMIND_S
        while self._remote and not all(self._inbox):
            if clock.now() > remind_at:
                missing = ", ".join(str(rank) for rank, inbox in enumerate(self._inbox) if not inbox)
                log.warning("still waiting for rank %s at %s", missing, self.config.rank_address)
                remind_at += REMIND_S
            self.watch(wait_ms=100)

    def send(self, command: Command, body: bytes | memoryview = b"") -> None:
        header = command.model_dump_json().encode()
        for rank in range(self.config.ranks):
            self._listener.socket.send_multipart([str(rank).encode(), header, body], copy=False)

    def encode(self, ids: tuple[int, ...]) -> int:
        """Ask for a prompt's rows. They appear in `texts` under the ticket returned, unless it has been removed."""
        if not self.encoding:
            self._encoded_at = clock.now()
        self.texts[ticket := next(self._tickets)] = None
        self._listener.socket.send_multipart([b"0", Encode(ticket=ticket, ids=ids).model_dump_json().encode(), b""])
        return ticket

    @property
    def encoding(self) -> bool:
        return any(rows is None for rows in self.texts.values())

    def receive(self, rank: int, kind: type[T], patience: float | None = None) -> tuple[T, memoryview]:
        """A rank's next reply. `patience` is how long all ranks may go without progress."""
        reply, body = self._next_reply(rank, patience)
        if not isinstance(reply, kind):
            raise RankError(f"rank {rank} sent {reply.type} out of turn")
        return reply, body

    def _next_reply(self, rank: int, patience: float | None) -> tuple[Reply, memoryview]:
        self._advanced, patience = clock.now(), patience or self.config.hang_timeout
        while not self._inbox[rank]:
            self.watch(wait_ms=100)
            if not self._inbox[rank] and clock.now() - self._advanced > patience:
                raise RankError(self._describe_hang(patience))
        return self._inbox[rank].pop(0)

    def from_all(self, kind: type[T], patience: float | None = None) -> list[T]:
        return [self.receive(rank, kind, patience)[0] for rank in range(self.config.ranks)]

    def skip_past(self, kind: type[Reply]) -> None:
        """Drop each rank's replies, up to and including its next of this kind."""
        for rank in range(self.config.ranks):
            while not isinstance(self._next_reply(rank, None)[0], kind):
                pass

    def watch(self, wait_ms: int = 0) -> None:
        """Take in what has arrived, and raise if a rank is gone or silent."""
        if self._interrupted.is_set():
            raise RankError("the ranks were told to stop")
        while self._listener.socket.poll(wait_ms):
            wait_ms = 0
            name, header, *body = self._listener.socket.recv_multipart(copy=False)
            self._take(name.bytes, REPLIES.validate_json(header.bytes), body[0].buffer if body else memoryview(b""))
        for rank, process in enumerate(self._processes):
            if (code := process.poll()) is not None:
                raise RankError(f"rank {rank} {describe_exit(code)}")
        if self._raised is not None and clock.now() - self._raised[0] > BLAME_S:
            raise RankError(self._raised[1])
        now = clock.now()
        if self.encoding and now - self._encoded_at > (limit := TEXT_PATIENCE * self.config.hang_timeout):
            raise RankError(f"rank 0 has not encoded a prompt in {limit:g} s")
        for rank, heard in self._heard.items():
            if now - heard > self._silence_limit:
                raise RankError(f"rank {rank} has not answered for {self._silence_limit:g} s")

    def _describe_hang(self, seconds: float) -> str:
        furthest = max(pulse.steps for pulse in self._pulses)
        slowest = min(pulse.steps for pulse in self._pulses)
        if slowest == furthest and self.config.ranks > 1:
            return f"every rank has waited {seconds:g} s for its device or for another rank"
        behind = [str(rank) for rank, pulse in enumerate(self._pulses) if pulse.steps == slowest]
        return f"rank {' or '.join(behind)} made no progress for {seconds:g} s"

    def _take(self, sender: bytes, reply: Reply, body: memoryview) -> None:
        rank = int(sender.split()[0])
        if isinstance(reply, Hello) and reply.ranks != self.config.ranks:
            raise InputError(f"is {self.config.ranks}, but torchrun started {reply.ranks}", "ranks")
        if isinstance(reply, Failed):
            if reply.bad_option:
                raise InputError(reply.reason, reply.field)
            if sender.endswith(b"keeper"):  # a keeper reports only its rank's death
                raise RankError(f"rank {rank} {reply.reason}")
            self._raised = self._raised or (clock.now(), f"rank {rank} {reply.reason}")
            return
        if rank >= self.config.ranks:
            return  # a pulse that overtook its `Hello`
        self._heard[rank] = clock.now()
        if isinstance(reply, Encoded):
            self._encoded_at = clock.now()
            if reply.ticket in self.texts:
                self.texts[reply.ticket] = body
            return
        if not isinstance(reply, Pulse):
            self._inbox[rank].append((reply, body))
            return
        if reply.progress != self._pulses[rank].progress:
            self._advanced = clock.now()
        self._pulses[rank] = reply

    def interrupt(self) -> None:
        """Make the wait in progress, and any later one, raise."""
        self._interrupted.set()

    def stop(self) -> None:
        processes, self._processes = self._processes, []
        for process in processes:
            process.kill()  # all at once, so that none lives to complain of the others
        for process in processes:
            end_rank(process)
        self._listener.close()  # remote ranks exit when they notice this
        self._folder.remove()
