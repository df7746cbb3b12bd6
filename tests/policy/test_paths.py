import os
import random
import subprocess

import pytest
from msgspec.structs import replace

from capgraph.core.diagnostics import Source
from capgraph.core.workspace import Workspace
from capgraph.policy.protections import is_critical, is_protected
from capgraph.policy.rules.domains import DomainMatcher
from capgraph.policy.rules.paths import PathRules
from capgraph.system.files import LocalFiles
from tests.support.components import need
from tests.support.judging import ROUNDS, rules, workspace_of

NOWHERE = Workspace("/p/app", "/h/me", LocalFiles(), extra=("/p/lib",))


def covers(patterns, path, *, granting=False, workspace=NOWHERE, is_dir=False):
    matcher = PathRules(rules(*(f"Read({pattern})" for pattern in patterns)), workspace, granting=granting)
    return matcher.match(str(path), is_dir) is not None


@pytest.mark.parametrize(
    ("pattern", "path", "denies", "grants"),
    [
        (".env", "/p/app/a/b/.env", True, True),
        (".env", "/p/lib/.env", True, False),
        (".env", "/p/app/.envrc", False, False),
        ("./.env", "/p/app/.env", True, True),
        ("./.env", "/p/app/a/.env", False, False),
        ("src/**", "/p/app/src/a/b", True, True),
        ("src/**", "/p/app/vendor/src/a", True, False),
        ("src/*.py", "/p/app/src/a/b.py", False, False),
        ("src", "/p/app/src/a/b.py", True, True),
        ("logs/", "/p/app/logs", False, False),
        ("logs/", "/p/app/a/logs/x", True, True),
        ("logs/**/", "/p/app/logs/x", True, False),
        ("**", "/p/other/x", False, False),
        ("../lib/**", "/p/lib/x", True, True),
        ("~/.ssh/**", "/h/me/.ssh/id", True, True),
        ("//srv/**", "/srv/x", True, True),
        ("/srv/**", "/p/app/srv/x", True, True),
        ("/srv/**", "/srv/x", True, False),
        ("/**", "/srv/x", False, False),
        ("pages/[id]/**", "/p/app/pages/[id]/x", True, True),
        ("*.pem", "/p/app/two\nlines.pem", True, True),
    ],
)
def test_anchors(pattern, path, denies, grants):
    assert (covers([pattern], path), covers([pattern], path, granting=True)) == (denies, grants)


@pytest.mark.parametrize("pattern", ["C:\\keys\\*", "//c/keys/*"])
def test_windows_paths(pattern):
    matcher = PathRules(rules(f"Read({pattern})"), NOWHERE, granting=True)
    assert matcher.match("C:\\keys\\a", real="C:\\keys\\a")


def test_a_single_slash_starts_at_the_rules_own_folder():
    matcher = PathRules(rules("Read(/notes/**)", base="/h/me/.claude"), NOWHERE, granting=True)
    assert matcher.match("/h/me/.claude/notes/a")
    assert not matcher.match("/p/app/notes/a")


def test_a_root_with_glob_characters_is_taken_literally():
    workspace = replace(NOWHERE, root="/p/[a]*")
    assert covers(["./x"], "/p/[a]*/x", workspace=workspace)
    assert not covers(["./x"], "/p/ab/x", workspace=workspace)


def test_a_folder_with_nothing_left_in_it_is_covered():
    assert covers(["hr/**"], "/p/app/hr", is_dir=True)
    assert not covers(["hr/**"], "/p/app/hr")
    assert covers(["hr/**", "!.env.example"], "/p/app/hr", is_dir=True)


def test_exemptions():
    assert not covers([".env*", "!.env.example"], "/p/app/.env.example")
    assert not covers(["hr/*", "!hr/open.md"], "/p/app/hr/open.md")
    assert not covers(["**", "!README.md"], "/p/app/README.md")
    assert covers(["hr/**", "!hr/open.md"], "/p/app/hr/open.md")
    assert covers(["!.env.example", ".env*"], "/p/app/.env.example")
    assert covers(["hr", "!hr/open.md"], "/p/app/hr/open.md")
    assert covers(["//p/app/.env*", "!.env.example"], "/p/app/.env.example")


def test_one_file_cannot_exempt_from_anothers_rule():
    listed = rules("Read(.env)", source=Source("managed.json")) + rules("Read(!.env)", source=Source("project.json"))
    assert PathRules(listed, NOWHERE, granting=False).match("/p/app/.env") is listed[0]


def test_links(project, tmp_path):
    workspace, root = workspace_of(project.root), project.root
    project.write("vault/key")
    project.write("docs/real.md")
    (root / "docs/in").symlink_to("../vault/key")
    (root / "docs/same").symlink_to("real.md")
    (root / "build").symlink_to(tmp_path)
    assert covers(["vault/**"], root / "docs/in", workspace=workspace)
    assert covers(["./docs/in"], root / "vault/key", workspace=workspace)
    (root / ".env").symlink_to("vault/key")
    assert covers([".env"], root / "vault/key", workspace=workspace)
    assert not covers([".env"], root / "vault/key", workspace=workspace, granting=True)
    assert covers(["docs/**"], root / "docs/same", workspace=workspace, granting=True)
    assert not covers(["docs/**"], root / "docs/in", workspace=workspace, granting=True)
    assert not covers(["build/**"], root / "build/x", workspace=workspace, granting=True)


def test_a_project_reached_through_a_link(project, tmp_path):
    (tmp_path / "alias").symlink_to(project.root)
    workspace = workspace_of(tmp_path / "alias")
    for root in (project.root, tmp_path / "alias"):
        assert covers(["src/**"], root / "src/a", workspace=workspace, granting=True)
        assert covers(["./.env"], root / ".env", workspace=workspace)


def test_a_deny_ignores_case_where_the_file_system_does():
    class Folding(LocalFiles):
        def kind(self, path):
            return "folder" if path.lower() == "/p/app" else None

    assert covers(["./.env"], "/p/app/.ENV", workspace=replace(NOWHERE, files=Folding()))
    assert not covers(["./.env"], "/p/app/.ENV")


def test_patterns_agree_with_git(project):
    """Random lists of patterns, each in a folder of its own, so that one run of git judges them all."""
    need("git")
    chance = random.Random(3)
    names = ["a", "b", "ab", "a.c", "b1"]
    parts = [*names, "*", "**", "a*", "*b", "?", "*.c", "[ab]", "[!a]*", "[a-b]?", "b[[:digit:]]", "\\a", "*a*"]
    paths = sorted({"/".join(chance.choices(names, k=chance.randint(1, 4))) for _ in range(50)})
    ours, asked = set(), []
    for number in range(120 * ROUNDS):
        patterns = [
            "!" * (chance.random() < 0.3)
            + "/".join(chance.choices(parts, k=chance.randint(1, 3)))
            + chance.choice(["", "", "/"])
            for _ in range(chance.randint(1, 4))
        ]
        if any(pattern.strip("!") == "*" for pattern in patterns):
            continue  # Read(*) is every call, not a pattern
        project.write(f"{number}/.gitignore", "\n".join(patterns))
        listed = rules(*(f"Read({pattern})" for pattern in patterns))
        matcher = PathRules(listed, NOWHERE, granting=True)  # the reading without the wider anchors
        asked += [f"{number}/{path}" for path in paths]
        ours |= {f"{number}/{path}" for path in paths if matcher.match(f"/p/app/{path}")}
    subprocess.run(["git", "init", "-q"], cwd=project, check=True)
    git = ["git", "check-ignore", "--stdin"]
    theirs = subprocess.run(git, cwd=project, input="\n".join(asked), capture_output=True, text=True).stdout.split()
    assert len(theirs) > 500
    differences = sorted(ours ^ set(theirs))
    assert not [(path, (project.root / path.split("/")[0] / ".gitignore").read_text()) for path in differences[:5]]


def test_below_finds_what_matching_each_file_finds(project):
    chance = random.Random(4)
    files = [project.write("/".join([*chance.choices("abc", k=chance.randrange(4)), name])) for name in "xyz" * 12]
    for _ in range(60 * ROUNDS):
        pattern = "/".join(chance.choices([*"abcxy", "*", "**"], k=chance.randint(1, 3)))
        matcher = PathRules(rules(f"Read(./{pattern})"), workspace_of(project.root), granting=False)
        found = [path for path, _ in matcher.below(str(project.root))]
        for file in map(str, files):
            assert any(f"{file}/".startswith(f"{path}/") for path in found) == bool(matcher.match(file)), pattern


@pytest.mark.parametrize(
    ("path", "protected"),
    [
        (".git/hooks/pre-commit", True),
        ("sub/.GIT/config", True),
        (".claude/settings.json", True),
        (".claude/plans/a.md", False),
        (".claude/worktrees/w/src/a.py", False),
        (".claude/worktrees/w/.claude/settings.json", True),
        ("capgraph.toml", True),
        ("a/.npmrc", True),
        (".github/workflows/ci.yml", False),
        (".gitignore", False),
        ("state/trust.json", True),
        ("stately", False),
    ],
)
def test_protected(path, protected):
    assert is_protected(f"/p/app/{path}", replace(NOWHERE, protected=("/p/app/state",))) == protected


def test_protection_holds_at_both_ends_of_a_link(project):
    workspace = workspace_of(project.root)
    project.write("conf/policy.toml")
    (project.root / "capgraph.toml").symlink_to("conf/policy.toml")
    (project.root / "innocent").symlink_to(".git/config")
    assert is_protected(f"{project.root}/innocent", workspace)
    assert is_protected(f"{project.root}/conf/policy.toml", workspace)
    assert not is_protected(f"{project.root}/conf/other.toml", workspace)


def test_a_project_below_a_protected_name_is_not_all_protected():
    workspace = replace(NOWHERE, root="/h/me/.claude/plugins/mine")
    assert not is_protected(f"{workspace.root}/src/a.py", workspace)
    assert is_protected(f"{workspace.root}/.git/config", workspace)


def test_critical():
    assert all(is_critical(path, NOWHERE) for path in ("/", "/usr", "/h/me", "/p/app", "/p/lib", "/p"))
    assert not any(is_critical(path, NOWHERE) for path in ("/p/app/build", "/h/me/old", os.devnull))


@pytest.mark.parametrize(
    ("pattern", "host", "matches"),
    [
        ("example.com", "EXAMPLE.com.", True),
        ("example.com", "www.example.com", False),
        ("example.com", "example.com.other.test", False),
        ("*.example.com", "a.b.example.com", True),
        ("*.example.com", "example.com", False),
        ("*.example.com", "notexample.com", False),
        ("example.*", "example.org", True),
        ("example.*", "example.other.test", False),
        ("*", "anything.test", True),
        ("bücher.test", "xn--bcher-kva.test", True),
        ("[::1]", "::1", True),
        ("example.com:443", "example.com", True),
        ("example.com:8080", "example.com", False),
    ],
)
def test_domains(pattern, host, matches):
    assert DomainMatcher("WebFetch", pattern).matches((host, 443)) == matches
