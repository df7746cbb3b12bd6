"""The example's service, with one more tool, which lasts as long as the file `hold` exists."""

import asyncio
import os
from pathlib import Path

import service

from capgraph import tool


@tool
async def ship(order: str) -> str:
    with open("shipped", "a") as file:
        print(order, os.environ["WORKER"], file=file)
    while Path("hold").exists():
        await asyncio.sleep(0.02)
    return "shipped"


service.TOOLS = [*service.TOOLS, ship]
celery = service.celery
