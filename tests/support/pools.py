"""Driving a `ServerPool` with no session around it."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

from capgraph.mcp.pool import ServerPool


@asynccontextmanager
async def running(*configs, **options):
    pool = ServerPool(configs, **options)
    try:
        pool.start()
        await pool.ready()
        yield pool
    finally:
        await pool.aclose()


def context(elicitor=None, progress=lambda *report: None):
    return SimpleNamespace(elicitor=elicitor, progress=progress)


async def call(pool, name, /, using=None, **arguments):
    return await pool.tool(name).run(arguments, using or context())


def names(pool):
    return [tool.name for tool in pool.catalogue.tools]


def status(pool, name=None):
    return next(server for server in pool.catalogue.servers if name in (None, server.name))
