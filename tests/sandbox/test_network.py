"""Real programs, through the proxy, to servers that the test starts on loopback."""

import json
import os
import socket
import ssl
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from capgraph.core.actions import Connects
from capgraph.core.rules import Decision
from capgraph.system.folders import project_folder
from tests.support.components import need

pytestmark = pytest.mark.spec("R48")


async def test_there_is_no_network_unless_a_domain_is_allowed(box, server):
    need("curl")
    done = await box.run(f"curl -sS {server.url}/hello")
    assert done.status == 7 and not server.requests
    assert "sandbox.network.allowedDomains" in done.notes


async def test_a_read_only_sandbox_has_none(box, server):
    need("curl")
    done = await box.configure(allowed_domains=("127.0.0.1",), read_only=True).run(f"curl -sS {server.url}/hello")
    assert done.status and not server.requests and "no network in plan mode" in done.notes


async def test_curl_plain_tunnelled_and_posting(box, server, project):
    need("curl")
    project.write("body", "x" * 2_000_000)
    box.configure(allow=["WebFetch(domain:localhost)"])
    url = f"http://localhost:{server.port}"
    done = await box.run(
        "NO_PROXY= no_proxy=;"
        f"curl -sS -H 'Host: other.test' {url}/hello {url}/hello; curl -sS --proxytunnel {url}/hello;"
        f"curl -sS -H Expect: --data-binary @body {url}/echo | cmp - body"
    )
    assert (done.status, done.output) == (0, "hello from the server" * 3)
    assert {headers["Host"] for _, headers in server.requests} == {f"localhost:{server.port}"}
    assert not any(name.lower().startswith("proxy") for _, headers in server.requests for name in headers)
    log = map(json.loads, Path(project_folder(str(box.root), "network.jsonl")).read_text().splitlines())
    assert [(entry["host"], entry["outcome"]) for entry in log] == [("localhost", "connected to 127.0.0.1")] * 4


async def test_git_and_pip_over_tls(box, server, tmp_path):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    making = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=t -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(
        [need("openssl"), *making.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    accept = server.web.get_request
    server.web.get_request = lambda: (context.wrap_socket((pair := accept())[0], server_side=True), pair[1])

    origin = server.folder / "origin"
    box.git("init", "-q", origin), box.git("-C", origin, "commit", "-qm", "served", "--allow-empty")
    box.git("-C", origin, "update-server-info")
    with zipfile.ZipFile(server.folder / "tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
    pip = next(Path(sys.base_prefix).glob("lib/*/ensurepip/_bundled/pip-*.whl"), None)
    pip = f"{sys.executable} {pip}/pip" if pip else need("pip")

    url = server.url.replace("http", "https")
    done = await box.configure(allowed_domains=(f"127.0.0.1:{server.port}",)).run(
        f"git clone -q {url}/origin/.git copy && {pip} download -q --isolated --disable-pip-version-check"
        f" --retries 0 --no-cache-dir --no-index --cert {certificate} --find-links {url}/ tiny",
        env=dict.fromkeys(("GIT_SSL_CAINFO", "REQUESTS_CA_BUNDLE"), str(certificate)) | {"PIP_CONFIG_FILE": os.devnull},
    )
    assert done.status == 0 and "connection" not in done.notes, done.output
    assert box.git("-C", "copy", "log", "--format=%s") == "served\n"
    assert (box.root / "tiny-1-py3-none-any.whl").exists()


async def test_nothing_goes_round_the_rules(box, server):
    need("curl")
    with socket.socket(type=socket.SOCK_DGRAM) as datagrams:
        datagrams.bind(("127.0.0.1", 0)), datagrams.setblocking(False)
        box.configure(allowed_domains=("a.test", f"127.0.0.1:{datagrams.getsockname()[1]}"))
        assert (await box.run(f"curl -sS --noproxy '*' {server.url}/hello")).status == 7
        await box.python(f"from socket import *; socket(type=SOCK_DGRAM).sendto(b'x', {datagrams.getsockname()})")
        await box.python(
            f"from socket import *; socket().sendto(b'GET /\\n\\n', MSG_FASTOPEN, ('127.0.0.1', {server.port}))"
        )
        with pytest.raises(BlockingIOError):
            datagrams.recv(1)
    assert not server.requests


async def test_a_refusal_names_the_rule_or_the_setting(box, server):
    need("curl")
    box.configure(allowed_domains=("*",), deny=["WebFetch(domain:localhost)"])
    done = await box.run(f"curl -sS --noproxy '' {server.url}/hello http://localhost:{server.port}/hello")
    assert not server.requests
    assert f'add "127.0.0.1:{server.port}" to sandbox.network.allowedDomains' in done.notes
    assert "denied by WebFetch(domain:localhost)" in done.notes


async def test_a_new_host_is_asked_about_once(box, server):
    need("curl")
    asked = []

    async def authorise(action):
        asked.append(action)
        return Decision("allow")

    box.configure(allowed_domains=("a.test",))
    done = await box.run(f"curl -sS --noproxy '' {server.url}/hello {server.url}/hello", authorise=authorise)
    assert done.output == "hello from the server" * 2
    assert asked == [Connects("127.0.0.1", server.port, private=True)]


@pytest.mark.parametrize("lacking", ["can_borrow_sockets", "can_trap_calls"])
async def test_where_the_supervisor_cannot_connect_the_proxy_still_works(box, server, monkeypatch, lacking):
    if box.backend == "seatbelt":
        pytest.skip("Seatbelt has no supervisor")
    monkeypatch.setattr(f"capgraph.system.linux.{lacking}", lambda: False)
    box.configure(allowed_domains=(f"127.0.0.1:{server.port}",))
    assert (await box.run(f"{need('curl')} -sS {server.url}/hello")).output == "hello from the server"
    assert "PermissionError" in (await box.python("from socket import *; socket(AF_UNIX)")).output


async def test_a_server_inside_is_reached_directly(box):
    if box.backend == "seatbelt":
        pytest.skip("Seatbelt shares the machine's loopback")
    code = "from socket import *; s = create_server(('127.0.0.1', 0)); print('up'); create_connection(s.getsockname())"
    done = await box.python(code)
    assert done.status == (box.backend == "landlock")
    assert "up\n" in (await box.configure(allow_local_binding=True).python(code)).output
