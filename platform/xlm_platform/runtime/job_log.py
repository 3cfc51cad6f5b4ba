"""The log of a Ray job as it grows, over a websocket that may drop at any time."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from aiohttp import ClientError

_QUIET_SECONDS = 300  # A router can drop a connection without telling either end.


def tail_log(client: Any, job_id: str, skip: int) -> Iterator[str]:
    """Yield the log from character `skip` on, until the connection ends for any reason.

    Ray sends the log from its beginning to each new connection.
    """
    logging.getLogger(type(client).__module__).addFilter(_is_worth_showing)
    pieces = client.tail_job_logs(job_id)

    async def next_piece() -> str:
        return await asyncio.wait_for(anext(pieces), _QUIET_SECONDS)

    with asyncio.Runner() as runner, suppress(StopAsyncIteration, OSError, ClientError, RuntimeError):
        while True:
            piece = runner.run(next_piece())
            if unseen := piece[skip:]:
                yield unseen
            skip = max(0, skip - len(piece))


def _is_worth_showing(record: logging.LogRecord) -> bool:
    """Filter out Ray's report of each closed connection, which would land in the middle of the job's own log."""
    return not record.getMessage().startswith("WebSocket closed")
