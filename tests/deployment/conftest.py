import socket
import subprocess
from pathlib import Path

import httpx2
import pytest

from tests.support.components import TOOLS, missing, need

SETTINGS = """
[gateway]
approvers = ["group:leads"]
{more}
[gateway.oauth]
issuer = "{issuer}"
resource = "{resource}"
scopes = ["tools"]
client_id = "gateway"
client_secret_env = "GATEWAY_SECRET"
agents = [
  {{ claim = "groups", value = "engineering", agent = "main" }},
  {{ claim = "groups", value = "support", agent = "reader" }},
]
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


class Issuer:
    """`port` is where clients are to reach the gateway."""

    def __init__(self, process, port):
        self.process, self.port, self.resource = process, port, f"http://127.0.0.1:{port}/mcp"
        self.url = next(line for line in process.stdout if line.startswith("http")).strip()

    def settings(self, more=""):
        return SETTINGS.format(issuer=self.url, resource=self.resource, more=more)

    def token(self, account, **more):
        query = {"account": account, "audience": self.resource, **more}
        return httpx2.get(f"{self.url}/test/token", params=query, trust_env=False).text

    def rotate(self):
        httpx2.get(f"{self.url}/test/rotate", trust_env=False)


@pytest.fixture
def issuer(project, monkeypatch):
    if not (TOOLS / "node_modules/oidc-provider").exists():
        missing("oidc-provider is not installed")
    monkeypatch.setenv("GATEWAY_SECRET", "the gateway's secret")
    project.agent("reader", tools="mcp__wiki__echo, mcp__crm")
    port = free_port()
    command = [need("node"), Path(__file__).with_name("issuer.mjs"), TOOLS / "node_modules", f"http://127.0.0.1:{port}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Issuer(process, port)
        finally:
            process.kill()
