"""Cancelling work so that its clean-up reaches its end."""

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


async def race(*work: Awaitable[object]) -> None:
    """Wait for the first job to end, and raise its error, if any. Cancel the other jobs, and wait for them."""
    jobs = [asyncio.ensure_future(each) for each in work]
    try:
        ended, _ = await asyncio.wait(jobs, return_when=asyncio.FIRST_COMPLETED)
        ended.pop().result()
    finally:
        for job in jobs:
            job.cancel()
        await uninterrupted(asyncio.wait(jobs))
