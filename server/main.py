"""The front-end process: its socket, its log and its signals."""

import asyncio
import logging
import signal
import socket
from contextlib import closing

from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.errors import InputError
from worldreel.server.app import make_app
from worldreel.server.config import ServerConfig
from worldreel.server.service import Service
from worldreel.server.web.gate import is_loopback, request_id
from worldreel.server.web.listener import WebServer, listen

log = logging.getLogger("worldreel.server")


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

    web = WebServer(make_app(service), service.config)
    serving = asyncio.create_task(web.serve([listener]))
    endings = [asyncio.create_task(drain()), asyncio.create_task(interrupt.wait())]
    done, _ = await asyncio.wait([serving, *endings, *service.start()], return_when=asyncio.FIRST_COMPLETED)
    await service.stop()
    web.should_exit = True
    await serving
    for task in done:
        task.result()
