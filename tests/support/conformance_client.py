"""capgraph's upstream side as a client for the official conformance suite, which appends a URL:

conformance client --command "python -m tests.support.conformance_client" --scenario tools_call
"""

import asyncio
import json
import os
import sys
import tempfile
from pathlib import Path
from urllib.parse import urljoin

from capgraph.core.ports import ToolError
from capgraph.core.settings import OAuthSettings, ServerConfig
from tests.support.http_servers import log_in
from tests.support.pools import context, running, status
from tests.support.project import Project

LOGINS = 3


async def accept(params):
    return {"action": "accept", "content": {}}


async def use(config):
    """Call every tool. False when a login is wanted."""
    async with running(config) as pool:
        if status(pool).state == "failed":
            sys.exit(status(pool).detail)
        for info in pool.catalogue.tools:
            arguments = {"a": 1, "b": 2} if info.raw_name == "add_numbers" else {}
            try:
                await pool.tool(info.name).run(arguments, context(accept))
            except ToolError as error:
                if "capgraph login" in str(error):
                    return False
                raise
        return status(pool).state == "connected"


def settings(scenario, url, given):
    """What a user would write under `oauth` for the scenarios that need it."""
    if scenario == "auth/basic-cimd":
        return {"client_id": "https://conformance-test.local/client-metadata.json"}
    if scenario == "auth/2025-03-26-oauth-metadata-backcompat":
        return {"metadata_url": urljoin(url, "/.well-known/oauth-authorization-server")}
    return {"client_id": given["client_id"]} if "client_id" in given else {}


async def main(url, project):
    given = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
    if "client_secret" in given:
        os.environ["MCP_CLIENT_SECRET"] = given["client_secret"]
    oauth = settings(os.environ.get("MCP_CONFORMANCE_SCENARIO"), url, given)
    keys = "".join(f'oauth.{key} = "{value}"\n' for key, value in oauth.items())
    project.write("capgraph.toml", f'[mcp.suite]\nurl = "{url}"\n{keys}')
    config = ServerConfig(name="suite", transport="http", url=url, oauth=OAuthSettings(**oauth))
    for _ in range(LOGINS):
        if await use(config):
            return
        if error := await log_in(project, "suite"):
            sys.exit(error)
    sys.exit("the server keeps asking for a login")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        asyncio.run(main(sys.argv[-1], Project(Path(root))))
