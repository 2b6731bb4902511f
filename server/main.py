"""The front-end process: its socket, its log and its signals."""

import asyncio
import logging
import os
import signal
from contextlib import closing, suppress

from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.errors import InputError
from worldreel.engine.heap import keep_heap_small
from worldreel.server.app import make_app
from worldreel.server.clock import AwakeLoop
from worldreel.server.config import ServerConfig
from worldreel.server.service import Service
from worldreel.server.web.gate import is_loopback
from worldreel.server.web.listener import LimitedListener, WebServer, listen
from worldreel.server.web.logs import server_log

log = logging.getLogger("worldreel.server")


def serve(config: ServerConfig) -> None:
    keep_heap_small()
    with server_log(as_json=config.log_format == "json"):
        _serve(config)


def _serve(config: ServerConfig) -> None:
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
        with suppress(OSError):  # nobody has to be reading
            os.write(1, f"Worldreel is at http://{host}:{listener.getsockname()[1]}/\n".encode())
        with asyncio.Runner(loop_factory=AwakeLoop) as runner:
            runner.run(run(service, listener))


async def run(service: Service, listener: LimitedListener) -> None:
    """SIGTERM drains. Ctrl-C, or a second SIGTERM, stops now; either way, unfinished clips run at the next start."""
    terminate, interrupt, loop = asyncio.Event(), asyncio.Event(), asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, lambda: (interrupt if terminate.is_set() else terminate).set())
    loop.add_signal_handler(signal.SIGINT, interrupt.set)

    async def drain() -> None:
        await terminate.wait()
        await service.drain()

    web = WebServer(make_app(service), service.config, listener)
    duties = await service.start(listener.getsockname()[1])
    serving = asyncio.create_task(web.serve([listener]))
    endings = [asyncio.create_task(drain()), asyncio.create_task(interrupt.wait())]
    done, _ = await asyncio.wait([serving, *endings, *duties], return_when=asyncio.FIRST_COMPLETED)
    await service.stop()
    web.should_exit = True
    await serving
    await service.records.leave()
    for task in done:
        task.result()
