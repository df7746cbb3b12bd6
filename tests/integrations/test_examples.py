import importlib
import io
import runpy
import sys
from pathlib import Path

import pytest

from capgraph.core.diagnostics import MissingExtra
from tests.support.frameworks import mock_model
from tests.support.models import call

EXAMPLES = Path(__file__).parents[2] / "examples/integrations"
PACKAGES = {"pydantic_ai": "pydantic_ai", "openai_agents": "agents", "langchain": "langchain"}


@pytest.mark.parametrize("name", PACKAGES)
def test_the_example_reads_is_refused_and_asks(name, project, monkeypatch, capsys):
    project.write("README.md", "A shop for tangerines.")
    project.write(".env", "KEY=hunter2")
    reads = [call("Read", file_path="README.md"), call("Read", file_path=".env")]
    writes = [call("Write", file_path=path, content="Fruit.") for path in ("NOTES.md", "OTHER.md")]
    with mock_model([reads, writes, "I wrote the notes."]) as model:
        monkeypatch.setenv("OPENAI_BASE_URL", model.url("openai-responses"))
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        monkeypatch.setattr(sys, "stdin", io.StringIO("y\nn\n"))
        monkeypatch.chdir(project.root)
        runpy.run_path(str(EXAMPLES / f"with_{name}.py"), run_name="__main__")
    assert capsys.readouterr().out.endswith("I wrote the notes.\n")
    assert "tangerines" in model.requests[-1].text and "hunter2" not in model.requests[-1].text
    assert (project.root / "NOTES.md").read_text() == "Fruit." and not (project.root / "OTHER.md").exists()


@pytest.mark.parametrize(("name", "package"), PACKAGES.items())
def test_importing_an_adapter_without_its_extra_says_what_to_install(name, package, monkeypatch):
    for module in {package, *(each for each in sys.modules if each.startswith(f"{package}."))}:
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, f"capgraph.integrations.{name}", raising=False)
    with pytest.raises(MissingExtra, match=rf"pip install .*\[{name.replace('_', '-')}\]"):
        importlib.import_module(f"capgraph.integrations.{name}")
