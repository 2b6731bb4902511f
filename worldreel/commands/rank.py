"""`worldreel rank`: ranks on other machines."""

from typing import Annotated

import typer

from worldreel.engine.link.keeper import keep_rank
from worldreel.server.web.logs import server_log


def rank(
    rank_address: Annotated[str, typer.Option(envvar="WORLDREEL_RANK_ADDRESS", help="The front end's HOST:PORT.")],
    rank_secret: Annotated[str | None, typer.Option(envvar="WORLDREEL_RANK_SECRET", help="Shared with it.")] = None,
) -> None:
    """Be a rank of a server on another machine. Run it under torchrun, and the server with --rank-address."""
    with server_log():
        keep_rank(rank_address, rank_secret)
