"""Flower's SuperLink on a Unix socket. It ends when the process that started it does."""

import sys
from dataclasses import replace

import uvicorn
from flwr.superlink.cli.flower_superlink import SuperLinkLifespan, _parse_superlink_lifespan_config
from flwr.superlink.main import create_app

from protocols.transport.superlink import exit_with_parent

if __name__ == "__main__":
    exit_with_parent()
    socket = sys.argv.pop(1)
    # Flower's command line ties signatures to TLS. Here TLS ends at the front.
    config = replace(_parse_superlink_lifespan_config(), enable_supernode_auth=True)
    uvicorn.run(create_app(config, SuperLinkLifespan), uds=socket, log_level="warning")
