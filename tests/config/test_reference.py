import runpy
from pathlib import Path


def test_the_reference_page_says_what_the_declarations_do():
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts/reference.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "run `make reference`"
