"""Clean-ups that must reach their end."""

import asyncio
from collections.abc import Awaitable


async def uninterrupted(work: Awaitable[object]) -> None:
    """Finish a clean-up however often the caller is cancelled meanwhile, then pass the cancellation on."""
    task = asyncio.ensure_future(work)
    cancelled = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancelled = error
    task.result()
    if cancelled:
        raise cancelled
