"""The life of a viewer's socket, whatever its protocol: start a stream, listen and play at once, say why it ends."""

from abc import ABC, abstractmethod
from contextlib import suppress

from fastapi import WebSocket

from worldreel.engine.errors import InputError
from worldreel.server.access.callers import caller_of
from worldreel.server.errors import Refusal, as_refusal
from worldreel.server.live.connection import MAX_CONTROL_LENGTH, Connection, Gone
from worldreel.server.live.relay import Elsewhere
from worldreel.server.live.stream import LiveStream
from worldreel.server.routes.realtime_messages import Watch
from worldreel.server.routes.watch import watch_on_socket
from worldreel.server.service import service_of


class Viewer(ABC):
    close_codes = {429: 1013, 500: 1011, 503: 1012}  # noqa: RUF012 (by an error's status; any other is 1008)
    stream: LiveStream

    def __init__(self, socket: WebSocket) -> None:
        self.socket, self.service, self.caller = socket, service_of(socket), caller_of(socket)
        self.connection = Connection(socket, self.service.config.client_timeout)
        self.stopped_s: float | None = None  # when the viewer asked for the end
        self.outlives_server = False
        self.to_relay: list[str] = []  # what another replica must be told first, if it turns out to have the stream
        self.resumable = False

    @abstractmethod
    async def begin(self) -> LiveStream | Watch:
        """Read the first message, and start or resume a stream, or say which to watch. Nothing large may be kept."""

    @abstractmethod
    async def handle(self, message: str | bytes) -> None:
        """Act on a later message. If it cannot be used, raise: the viewer is told, and the stream goes on."""

    @abstractmethod
    async def play(self) -> None:
        """Send the stream's packets until there are no more."""

    @abstractmethod
    async def say_done(self) -> None: ...

    @abstractmethod
    def error_message(self, refusal: Refusal, fatal: bool) -> str | bytes: ...

    async def handle_unread(self) -> None:  # noqa: B027 (only a stream that can be resumed needs it)
        """Act on what the viewer sent just before it went."""

    async def serve(self) -> None:
        with self.service.guard.holding(self.caller, self.connection.cut_off):
            await self._serve()

    async def _serve(self) -> None:
        await self.connection.accept()
        refusal, code = None, 1000
        try:
            try:
                with self.connection.incoming.arrival():
                    begun = await self.begin()
                if isinstance(begun, Watch):
                    await watch_on_socket(self.socket, self.connection, begun)
                else:
                    self.stream = begun
                    refusal = await self._run()
            except Elsewhere as moved:
                code = await self.service.relays.run(self.connection, moved.owner, self.to_relay, self.resumable)
        except Gone:
            pass
        except Exception as error:
            refusal = as_refusal(error).with_traceback(None)  # which would tie this frame, and its image, in a cycle
        if refusal is not None:
            with suppress(Gone):
                await self.connection.send(self.error_message(refusal, fatal=True))
        await self.connection.close(code if refusal is None else self.close_codes.get(refusal.status, 1008))

    async def _run(self) -> Refusal | None:
        """Returns the error that ended the stream, if one did."""
        may_come_back = False
        try:
            await self.connection.run(self._listen(), self.play())
            if self.stream.error is not None and self.stopped_s is None:
                if self.stream.error.code == "shutting_down":
                    await self.service.streams.secure(self.stream)
                return self.stream.error
            if self.stopped_s is not None:
                await self.service.streams.stop(self.stream)
            may_come_back = True  # its last chunks may yet be lost on the way
            await self.say_done()
            return None
        except Gone:
            may_come_back = True
            await self.handle_unread()
            raise
        finally:
            for_good = not may_come_back or self.stopped_s is not None
            self.outlives_server = self.service.streams.viewer_left(self.stream, self.connection, for_good)

    async def _listen(self) -> None:
        while self.stopped_s is None:
            message = await self.connection.receive()
            try:
                if len(message) > MAX_CONTROL_LENGTH:
                    raise Refusal(413, "too_large", f"a control message may have {MAX_CONTROL_LENGTH} characters")
                await self.handle(message)
            except (InputError, Refusal) as error:
                await self.connection.send(self.error_message(as_refusal(error), fatal=False))
