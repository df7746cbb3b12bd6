"""Every link in the docs leads somewhere, and every Python block runs, in a small project and against the mock model.

The blocks of a page run in order and share their names, and may use `await` at the top level. One that cannot run by
itself starts with the comment `# A fragment`, and then only has to compile.
"""

import ast
import asyncio
import inspect
import re
import shlex
import socket
import textwrap
from pathlib import Path

import pytest

from tests.support.frameworks import QUIET, mock_model
from tests.support.models import call
from tests.support.project import Project

ROOT = Path(__file__).parents[2]
FRAGMENT = "# A fragment"
BLOCK = re.compile(r"^ *```(?:python|py)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def run_page(page):
    text, names = page.read_text(), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        source = textwrap.dedent(block[1])
        padded = "\n" * text.count("\n", 0, block.start(1)) + source  # so that a traceback points into the page
        code = compile(padded, str(page), "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if not source.startswith(FRAGMENT) and inspect.iscoroutine(running := eval(code, names)):
            asyncio.run(running)


def reply(request):
    """One call first, so that each loop goes round."""
    return call("Glob", pattern="*.md") if "Glob" in request.tools and not request.results else "Done."


@pytest.fixture
def reader(project, monkeypatch):
    """The machine of someone who follows the docs, except that only loopback exists."""
    project.write("README.md", "A shop.")
    project.agent("reviewer", tools="Read, Grep, Glob, Bash")
    monkeypatch.chdir(project.root)
    monkeypatch.setattr("builtins.input", lambda prompt="": "y")
    resolve, strangers = socket.getaddrinfo, []

    def loopback_only(host, *more, **options):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            strangers.append(host)
            raise socket.gaierror("only the mock model exists here")
        return resolve(host, *more, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    with mock_model(reply) as model:
        urls = {"ANTHROPIC_BASE_URL": model.url("anthropic"), "OPENAI_BASE_URL": model.url("openai-responses")}
        for name, value in {**QUIET, **urls, "ANTHROPIC_API_KEY": "none", "OPENAI_API_KEY": "none"}.items():
            monkeypatch.setenv(name, value)
        yield
    assert not strangers, f"a block that needs a network must start with `{FRAGMENT}`"


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_the_python_of_a_page_runs(page, reader):
    run_page(page)


@pytest.mark.parametrize(
    ("source", "error"),
    [("await missing()", NameError), (f"{FRAGMENT}\nmissing(", SyntaxError)],
    ids=["runs", "compiles"],
)
def test_a_faulty_block_is_caught(source, error, project):
    with pytest.raises(error):
        run_page(project.write("page.md", f"```python\n{FRAGMENT}\nmissing()\n```\n\n```python\n{source}\n```\n"))


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_within_the_project_leads_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))]
    assert links
    for page, link in links:
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {link}"


@pytest.mark.parametrize("name", ["README.md", "README.zh-CN.md"])
def test_the_command_in_the_readme_prints_what_it_shows(name):
    command, shown = re.search(r"(?s)```console\n\$ capgraph (.*?)\n(.*?)```", (ROOT / name).read_text()).groups()
    assert Project(ROOT / "examples/team").cli(*shlex.split(command), trust=False).stdout == shown
