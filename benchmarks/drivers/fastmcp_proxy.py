"""fastmcp as a stdio gateway, in its fastest form: one client shared by every call. Takes `.mcp.json` as text."""

import asyncio
import json
import sys

from fastmcp import Client
from fastmcp.server import create_proxy


async def main():
    async with Client(json.loads(sys.argv[1])) as client:
        await create_proxy(client).run_async(show_banner=False)


asyncio.run(main())
