"""`worldreel serve`."""

from server.config import ServerConfig
from worldreel.commands.options import with_options


@with_options(ServerConfig)
def serve(config: ServerConfig) -> None:
    """Serve clips, live streams, the player and the ledger."""
    from server.main import serve as run_server  # the only command that needs FastAPI

    run_server(config)
