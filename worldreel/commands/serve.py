"""`worldreel serve`."""

from worldreel.commands.options import with_options
from worldreel.engine.heap import lasting_objects
from worldreel.server.config import ServerConfig


@with_options(ServerConfig)
def serve(config: ServerConfig) -> None:
    """Serve clips, live streams, the player and the ledger."""
    with lasting_objects():
        from worldreel.server.main import serve as run_server  # the only command that needs FastAPI

    run_server(config)
