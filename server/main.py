"""The front-end process: its socket, its log and its signals."""

import asyncio
import logging
import signal
import socket
from contextlib import AbstractContextManager, closing, nullcontext

import uvicorn

from engine.checkpoints.find import find_model
from engine.errors import InputError
from server.app import make_app
from server.config import ServerConfig
from server.gate import MAX_BODY_BYTES, is_loopback, request_id
from server.service import Service

log = logging.getLogger("worldreel.server")


class WebServer(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # uvicorn would close every connection at once, and we drain first


def listen(config: ServerConfig) -> socket.socket:
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        listener = socket.create_server((config.host, config.port), family=family, backlog=1024)
    except OSError as error:
        raise InputError(f"cannot listen on {config.host} port {config.port}: {error.strerror}") from error
    # Connections inherit these. The kernel drops a peer that has vanished or takes no more data.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(2000 * config.client_timeout))
    return listener


def label_logs() -> None:
    def label(record: logging.LogRecord) -> bool:
        record.request_id = request_id.get()
        return True

    handler = logging.StreamHandler()
    handler.addFilter(label)
    logging.basicConfig(format="%(asctime)s %(levelname)s [%(request_id)s] %(message)s", handlers=[handler], force=True)


def serve(config: ServerConfig) -> None:
    label_logs()
    config.largest  # noqa: B018 (refuses a bad --max-size now)
    if config.file_root is not None and not config.file_root.expanduser().is_dir():
        raise InputError(f"{config.file_root} is not a folder", "file_root")
    spec = find_model(config)
    if spec.description:
        log.warning("%s: %s", spec.name, spec.description)
    if config.api_key is None and not is_loopback(config.host):
        log.warning("anyone who can reach %s may use this server; consider --api-key", config.host)
    with listen(config) as listener, closing(Service(config, spec)) as service:
        host = f"[{config.host}]" if ":" in config.host else config.host
        print(f"Worldreel is at http://{host}:{listener.getsockname()[1]}/", flush=True)
        asyncio.run(run(service, listener))


async def run(service: Service, listener: socket.socket) -> None:
    """SIGTERM drains. Ctrl-C, or a second SIGTERM, stops now; either way, unfinished clips run at the next start."""
    terminate, interrupt, loop = asyncio.Event(), asyncio.Event(), asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, lambda: (interrupt if terminate.is_set() else terminate).set())
    loop.add_signal_handler(signal.SIGINT, interrupt.set)

    async def drain() -> None:
        await terminate.wait()
        await service.drain()

    options = uvicorn.Config(
        make_app(service),
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        ws_max_size=MAX_BODY_BYTES,
        ws_per_message_deflate=False,  # frames do not shrink, and zlib would run on the event loop
        timeout_graceful_shutdown=3,
    )
    web = WebServer(options)
    serving = asyncio.create_task(web.serve([listener]))
    endings = [asyncio.create_task(drain()), asyncio.create_task(interrupt.wait())]
    done, _ = await asyncio.wait([serving, *endings, *service.start()], return_when=asyncio.FIRST_COMPLETED)
    await service.stop()
    web.should_exit = True
    await serving
    for task in done:
        task.result()
