"""What the two long-lived commands share: a log, and a clean stop."""

import logging
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from typer import Option

from protocols.limits import check_deployable

HealthPort = Annotated[
    int | None,
    Option(min=1, max=65535, metavar="PORT", help="Serve gRPC health checks on 127.0.0.1."),
]
Device = Annotated[str, Option(metavar="auto|cpu|cuda", help="Where torch computes.")]

log = logging.getLogger(__name__)


class Stopped(BaseException):
    """SIGTERM or Ctrl-C. Not an `Exception`, so nothing takes it for a teacher's failure."""


def _stop(number: int, _: object) -> None:
    raise Stopped(signal.Signals(number).name)


@contextmanager
def service() -> Iterator[None]:
    """Log to standard error. SIGTERM and Ctrl-C end the block, and the command exits with 0.

    Every step survives a kill, so none needs to finish.
    """
    check_deployable()
    stay_offline()
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    packages = "fedpate", "aggregator", "teacher_node", "learners", "protocols"
    loggers = list(map(logging.getLogger, packages))
    for logger in loggers:
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        logger.propagate = False
    previous = {number: signal.signal(number, _stop) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield
    except Stopped as stop:
        log.info("Stopped by %s. The same command carries on from here.", stop)
    finally:
        for number, before in previous.items():
            signal.signal(number, before)
        for logger in loggers:
            logger.removeHandler(handler)
            logger.propagate = True


def stay_offline() -> None:
    """A study must not be able to start a download: pretrained weights are installed beforehand."""
    os.environ["HF_HUB_OFFLINE"] = "1"


def checked_device(name: str) -> str:
    from protocols.study.settings import Running, validated

    return validated(Running, {"device": name}).device
