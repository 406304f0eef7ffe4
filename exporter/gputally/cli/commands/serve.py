import asyncio
import logging
from typing import Any

import click

from gputally import __version__
from gputally.agent.settings import Settings
from gputally.cli.node_options import node_options, option, settings_from
from gputally.cli.params import Address, Listen
from gputally.cli.running import quieten_grpc, run_until_signal


@click.command("serve")
@option("--listen", "The address of /metrics.", type=Listen(), default=":10180")
@node_options
def command(listen: Address, **flags: Any) -> None:
    """Run the node agent.

    Each flag can also be set in the environment: --node-name as GPUTALLY_NODE_NAME.
    """
    quieten_grpc()
    run_until_signal(_serve(settings_from(flags), listen), logging.INFO)


async def _serve(settings: Settings, listen: Address) -> None:
    from gputally.agent.loop import Agent, StaleLibraryError
    from gputally.agent.server import serving

    log = logging.getLogger("gputally")
    try:
        async with serving([Agent(settings)], *listen) as port:
            where = f"{listen.host}:{port}"
            log.info("gputally %s serves node %s on %s", __version__, settings.node_name, where)
            await asyncio.Future()
    except* StaleLibraryError:
        log.info("the driver was upgraded; exiting, so that a restart brings its new library")
