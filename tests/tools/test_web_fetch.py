import asyncio
import gzip
import socket
import ssl
import subprocess
from contextlib import asynccontextmanager

import pytest

from capgraph.core.actions import Connects
from capgraph.core.ports import ToolError
from capgraph.system.addresses import is_private
from tests.support.bench import PNG
from tests.support.components import need


def reply(body=b"", status=200, **headers):
    lines = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items())
    return f"HTTP/1.1 {status} X\r\nContent-Length: {len(body)}\r\n{lines}\r\n".encode() + body


@asynccontextmanager
async def serving(pages, tls=None):
    """A server on loopback: its port, and the requests that it got. A page of None never answers."""
    requests = []

    async def answer(reader, writer):
        requests.append((await reader.readuntil(b"\r\n\r\n")).decode())
        page = pages[requests[-1].split()[1]]
        writer.write(await reader.read() if page is None else page)
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0, ssl=tls) as server:
        yield server.sockets[0].getsockname()[1], requests


@pytest.fixture(autouse=True)
def lookups(monkeypatch):
    """Every name leads to loopback, so that no test can reach anything else."""
    names = []

    def getaddrinfo(host, port, *args, **kwargs):
        names.append(host)
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", port))]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return names


PRIVATE = """
    localhost a.localhost 127.8.8.8 0.0.0.0 10.1.2.3 172.31.0.1 192.168.0.1 169.254.7.7 100.64.0.1 224.0.0.1 240.0.0.1
    192.0.0.200 :: ::1 fe80::1 fd12::1 fec0::1 ff0e::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::a00:1 2002:a00:1::
"""


@pytest.mark.parametrize("host", PRIVATE.split())
def test_private_addresses(host):
    assert is_private(host)


@pytest.mark.parametrize(
    "host", ["example.com", "notlocalhost", "8.8.8.8", "172.32.0.1", "2606:4700::1", "64:ff9b::808:808"]
)
def test_public_addresses(host):
    assert not is_private(host)


@pytest.mark.parametrize(
    ("url", "action"),
    [
        ("HTTPS://Docs.Example.com./a b#c", Connects("docs.example.com", 443)),
        ("example.com:8443/x", Connects("example.com", 8443)),
        ("http://bücher.example", Connects("xn--bcher-kva.example", 80)),
        ("http://2130706433", Connects("127.0.0.1", 80, private=True)),
        ("http://0x7f.1", Connects("127.0.0.1", 80, private=True)),
        ("http://[::ffff:7f00:1]:81", Connects("127.0.0.1", 81, private=True)),
    ],
)
def test_a_host_has_one_spelling_and_is_not_looked_up(bench, lookups, url, action):
    assert bench.describe("WebFetch", url=url) == (action,) and not lookups


@pytest.mark.parametrize(
    "url", ["file:///x", "http://a.test@b.test", "http://a.test\\.b.test", "http://a:99999", "http://"]
)
def test_urls_that_are_not_fetched(bench, url):
    with pytest.raises(ToolError):
        bench.describe("WebFetch", url=url)


async def test_a_name_that_resolves_to_a_private_address_is_judged_as_such(bench, lookups):
    async with serving({"/": reply(b"hello")}) as (port, requests):
        bench.allows = lambda action: not action.private
        assert "private address" in await bench.error("WebFetch", url=f"http://wiki.test:{port}")
        assert bench.asked == [Connects("wiki.test", port, private=True)] and not requests
        bench.allows = lambda action: True
        lookups.clear()
        assert await bench.text("WebFetch", url=f"http://wiki.test:{port}") == "hello"
        assert lookups.count("wiki.test") == 1 and f"Host: wiki.test:{port}\r\n" in requests[0]


async def test_each_redirect_is_authorised_before_any_look_up(bench, lookups):
    pages = {"/a": reply(status=302, Location="b"), "/b": reply(b"end"), "/loop": reply(status=307, Location="/loop")}
    async with serving(pages) as (port, _):
        site = f"http://127.0.0.1:{port}"
        pages["/away"] = reply(status=301, Location=f"http://other.test:{port}/b")
        pages["/file"] = reply(status=302, Location="file:///absent")
        bench.allows = lambda action: action.host == "127.0.0.1"
        assert await bench.text("WebFetch", url=f"{site}/a") == f"[Redirected to {site}/b]\nend"
        assert bench.asked == [Connects("127.0.0.1", port, private=True)]
        assert "was refused" in await bench.error("WebFetch", url=f"{site}/away")
        assert "other.test" not in lookups
        assert "10 redirects" in await bench.error("WebFetch", url=f"{site}/loop")
        assert "not an http" in await bench.error("WebFetch", url=f"{site}/file")


async def test_kinds_of_reply_and_limits(bench, monkeypatch):
    pages = {
        "/gbk": reply("<p>你好".encode("gbk"), Content_Type="text/html; charset=GB2312"),
        "/png": reply(PNG),
        "/zip": reply(b"PK\0\0", Content_Type="application/zip"),
        "/404": reply(b"nope", 404),
        "/bomb": reply(gzip.compress(b"x" * 20_000_000, 1), Content_Encoding="gzip"),
        "/torn": reply(b"whole")[:-2],
        "/slow": None,
    }
    async with serving(pages) as (port, _):
        site = f"http://127.0.0.1:{port}"
        assert await bench.text("WebFetch", url=f"{site}/gbk") == "你好"
        assert (await bench.call("WebFetch", url=f"{site}/png")).content[0].media_type == "image/png"
        assert "application/zip" in await bench.error("WebFetch", url=f"{site}/zip")
        assert "HTTP 404.\nnope" in await bench.error("WebFetch", url=f"{site}/404")
        assert (
            await bench.text("WebFetch", url=f"{site}/bomb")
            == "[Only the first 5 MB were fetched.]\n" + "x" * 5 * 2**20
        )
        assert "Cannot fetch" in await bench.error("WebFetch", url=f"{site}/torn")
        monkeypatch.setattr("capgraph.tools.web.TIME_LIMIT", 0.1)
        assert "timed out" in await bench.error("WebFetch", url=f"{site}/slow")


async def test_the_certificate_is_checked_against_the_name(bench, tmp_path, monkeypatch):
    pem = tmp_path / "site.pem"
    request = (
        "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=x -addext subjectAltName=DNS:a.test"
    )
    subprocess.run([need("openssl"), *request.split(), "-keyout", pem, "-out", pem], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem)
    monkeypatch.setenv("SSL_CERT_FILE", str(pem))
    async with serving({"/": reply(b"safe")}, tls) as (port, _):
        assert await bench.text("WebFetch", url=f"https://a.test:{port}") == "safe"
        pem.unlink()  # the certificates are loaded once
        assert "mismatch" in await bench.error("WebFetch", url=f"https://b.test:{port}")
        monkeypatch.delenv("SSL_CERT_FILE")
        assert "self-signed" in await bench.error("WebFetch", url=f"https://a.test:{port}")


async def test_html_reads_as_markdown(bench):
    html = """<title>Guide</title><style>p{}</style><nav><a href=/>Home</a></nav><![odd x]>
    <h2>Set   <code>up</code></h2><div hidden><div>no</div>no</div><p>See <a href="b?x=1&amp;y">the <b>docs</b></a>.
    <a href=/icon><svg><g/></svg></a><script>if (a<b) {}</script><ol><li>one<ul><li>deep</ul><li>two</ol>
    <pre>\n<code>a  &lt; b\n  c</code></pre><table><tr><th>k<th>v<tr><td>1<td>2</table>R&D"""
    async with serving({"/a/": reply(html.encode(), Content_Type="text/html")}) as (port, _):
        text = await bench.text("WebFetch", url=f"http://h.test:{port}/a/")
    assert text == (
        f"Guide\n\n## Set `up`\n\nSee [the **docs**](http://h.test:{port}/a/b?x=1&y).\n\n1. one\n   - deep\n2. two\n\n"
        "```\na  < b\n  c\n```\n\n| k | v |\n| --- | --- |\n| 1 | 2 |\n\nR&D"
    )
