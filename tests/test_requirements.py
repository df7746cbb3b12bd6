"""Every requirement in requirements.md has a test, and every tag names a requirement."""

import re

from tests.support.components import REPOSITORY


def test_requirements_and_tags_match():
    required = set(re.findall(r"^\| ?(R\d\d) ?\|", (REPOSITORY / "tests/requirements.md").read_text(), re.MULTILINE))
    tags = (
        tag
        for path in (REPOSITORY / "tests").rglob("test_*.py")
        for tag in re.findall(r"^(?:@|pytestmark = )(?:pytest\.mark\.)?spec\((.*)\)", path.read_text(), re.MULTILINE)
    )
    assert len(required) == 48
    assert {found for tag in tags for found in re.findall(r"R\d+", tag)} == required
