import os
import random
import subprocess

import pytest

from capgraph.core.actions import Reads
from tests.support.components import need

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 25))


@pytest.fixture(params=["ripgrep", "fallback"])
def engine(request, monkeypatch):
    if request.param == "ripgrep":
        need("rg")
    else:
        monkeypatch.setenv("PATH", "")


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.py", "a.py"),
        ("**/*.py", ".hidden/h.py a.py src/b.py src/deep/c.py"),
        ("src/*.{py,ts}", "src/b.py src/b.ts"),
        ("{src/deep,.hidden}/?.p[xy]", ".hidden/h.py src/deep/c.py"),
        ("src/deep/", "src/deep/c.py"),
        ("app/[id]/*", "app/[id]/x.js"),
        ("./src/../a.py", "a.py"),
    ],
)
async def test_glob_patterns(bench, project, pattern, expected):
    for name in ("a.py", "src/b.py", "src/b.ts", "src/deep/c.py", ".hidden/h.py", ".git/g.py", "app/[id]/x.js"):
        project.write(name)
    assert sorted((await bench.text("Glob", pattern=pattern)).split("\n")) == expected.split()


async def test_glob_lists_the_newest_first_and_says_when_it_stops(bench, project):
    for number in range(502):
        os.utime(project.write(f"{number}.txt"), (number, number))
    lines = (await bench.text("Glob", pattern="*")).split("\n")
    assert lines[:2] == ["501.txt", "500.txt"] and "newest 500 of 502" in lines[-1]
    assert "No such file" in await bench.error("Glob", pattern="*", path="absent")
    assert "alternatives" in await bench.error("Glob", pattern="{a,b}" * 30)


@pytest.mark.spec("R45")
def test_the_folder_that_a_pattern_leads_to_is_what_is_authorised(bench, project, home):
    assert bench.describe("Glob", pattern="../other/*.py") == (Reads(str(project.root.parent / "other")),)
    assert bench.describe("Glob", pattern="/srv/**", path="src") == (Reads("/srv"),)
    assert bench.describe("Glob", pattern="~/notes/*") == (Reads(str(home / "notes")),)


async def test_ignored_files_agree_with_git(bench, project):
    git = need("git")
    subprocess.run([git, "init", "-q"], cwd=project, check=True)
    folders = ["", "a/", "b/", "a/b/", "a/b/a/"]
    for folder in folders:
        for name in ("x.py", "y.log", "c"):
            project.write(folder + name)
    names = ["a", "b", "c", "*", "**", "*.log", "x.*", "?", "[ab]", "[!a]"]
    for seed in range(ROUNDS):
        chooser = random.Random(seed)
        for file in (".gitignore", "a/.gitignore", ".git/info/exclude"):
            lines = [
                chooser.choice(["", "", "!", "/", "!/", "#"])
                + "/".join(chooser.choices(names, k=chooser.randint(1, 3)))
                + chooser.choice(["", "", "/", " "])
                for _ in range(chooser.randrange(4))
            ]
            project.write(file, chooser.choice(["\n", "\r\n"]).join(lines).encode())
        listed = subprocess.check_output([git, "ls-files", "-o", "--exclude-standard"], cwd=project, text=True).split()
        found = await bench.text("Glob", pattern="**")
        assert sorted(found.removeprefix("No files match.").split()) == sorted(listed), seed


async def test_a_search_below_the_top_inherits_its_ignores(bench, project):
    project.write(".gitignore", "*.log\n/src/gen\nvendor/\n")
    for name in ("src/a.py", "src/a.log", "src/gen/b.py", "vendor/c.py"):
        project.write(name)
    assert await bench.text("Glob", pattern="**", path="src") == "src/a.py"
    assert await bench.text("Glob", pattern="vendor/*") == "vendor/c.py"


async def test_denied_entries_are_withheld_and_cannot_be_guessed(bench, project, tmp_path):
    project.write("open.csv", "pay")
    secret = project.write("hr/wages.csv", "pay 900")
    (tmp_path / "elsewhere.csv").write_text("pay")
    for name, target in {"alias.csv": secret, "door": secret.parent, "out.csv": tmp_path / "elsewhere.csv"}.items():
        (project.root / name).symlink_to(target)
    (project.root / "same.csv").symlink_to("open.csv")
    bench.may_read = lambda path: "/hr/" not in path
    for text in (await bench.text("Glob", pattern="**/*.csv"), await bench.text("Grep", pattern="pay")):
        assert text.split("\n")[:-1] == ["open.csv", "same.csv"] and "withheld" in text
    assert await bench.text("Grep", pattern="900") == await bench.text("Grep", pattern="901")
    assert await bench.text("Glob", pattern="hr/w*") == await bench.text("Glob", pattern="hr/z*")


CASES = [
    ({"pattern": "two"}, "a.py\nb.txt\nwide.txt"),
    ({"pattern": "TWO", "-i": True, "type": "python"}, "a.py"),
    ({"pattern": "two", "glob": "*.{txt,md} !w*"}, "b.txt"),
    ({"pattern": "o", "output_mode": "count", "glob": "a.py,b.txt"}, "a.py:3\nb.txt:1"),
    ({"pattern": "two$", "output_mode": "content"}, "a.py:2:two\nb.txt:1:-- two\nwide.txt:1:two"),
    ({"pattern": "--", "output_mode": "content", "-n": False}, "b.txt:-- two"),
    ({"pattern": "one|six", "output_mode": "content", "-C": 1}, "a.py:1:one\na.py-2-two\n--\na.py-5-five\na.py:6:six"),
    ({"pattern": "five", "output_mode": "content", "context": 1, "-A": 0}, "a.py-4-four\na.py:5:five"),
    ({"pattern": "f[[:alpha:]]", "output_mode": "content", "-o": True}, "a.py:4:fo\na.py:5:fi"),
    ({"pattern": "ee.fo", "output_mode": "content", "multiline": True}, "a.py:3:three\na.py:4:four"),
    ({"pattern": "ee.fo"}, "No matches."),
    ({"pattern": r"(?<=世)\x{754c}", "output_mode": "content"}, "名 字.md:1:世界"),
    ({"pattern": "two", "head_limit": 1, "offset": 1}, "b.txt\n[There is more. Continue with offset 2.]"),
    ({"pattern": "two", "path": "ignored.txt"}, "ignored.txt"),
    ({"pattern": "^long", "output_mode": "content"}, f"long:1:long{'x' * 496} [cut]"),
]


@pytest.mark.parametrize(("arguments", "expected"), CASES, ids=[str(case[0]) for case in CASES])
async def test_both_engines_give_the_same(bench, project, engine, arguments, expected):
    project.write("a.py", "one\ntwo\nthree\nfour\nfive\nsix")
    project.write("b.txt", b"-- two\r\n")
    project.write("wide.txt", "two\n".encode("utf-16"))
    project.write("名 字.md", "世界\n")
    project.write("blob", b"two\0")
    project.write("long", "long" + "x" * 1_000_000)
    project.write("ignored.txt", "two")
    project.write(".gitignore", "ign*")
    os.mkfifo(project.root / "fifo")
    assert await bench.text("Grep", **arguments) == expected


async def test_text_outside_ascii_is_found_in_older_encodings(bench, project, engine):
    files = {"gbk": "// 订单的总价", "cp932": "// これは注文です", "cp1252": "café au lait", "utf-8": "订单 注文 café"}
    for encoding, text in files.items():
        project.write(encoding, text.encode(encoding))
    found = await bench.text("Grep", pattern="订单|注文|café", output_mode="content")
    assert sorted(found.split("\n")) == sorted(f"{encoding}:1:{text}" for encoding, text in files.items())


async def test_a_line_is_shown_in_its_files_encoding(bench, project, engine):
    project.write("a", "total = 1  # 订单的总价".encode("gbk"))
    assert await bench.text("Grep", pattern="total", output_mode="content") == "a:1:total = 1  # 订单的总价"


async def test_the_users_own_ignore_file_counts(bench, project, home):
    (home / ".gitconfig").write_text("[core]\n\texcludesFile = ~/ignored\n")
    (home / "ignored").write_text("*.swp")
    for name in (".git/HEAD", "a.swp", "a.py"):
        project.write(name)
    assert await bench.text("Glob", pattern="*") == "a.py"


async def test_bad_input_is_explained(bench, project, engine):
    assert "missing" in (await bench.error("Grep", pattern="(")).lower()
    os.mkfifo(project.root / "fifo")
    assert "a pipe" in await bench.error("Grep", pattern="x", path="fifo")
    assert "No such file" in await bench.error("Grep", pattern="x", path="absent")
    assert "only with multiline" in await bench.text("Grep", pattern=r"a\nb")


async def test_many_files_and_odd_names(bench, project, engine, monkeypatch):
    monkeypatch.setattr("capgraph.tools.files.grep.BATCH_BYTES", 200)
    for name in ("-e", "a\nb", os.fsdecode(b"c\xff"), "d", "e"):
        project.write(name, "x")
    assert await bench.text("Grep", pattern="x") == "-e\na\nb\nc\ufffd\nd\ne"


async def test_runaway_backtracking_is_stopped(bench, project, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr("capgraph.tools.files.grep.TIME_LIMIT", 0.3)
    project.write("a", "a" * 100 + "!")
    assert "was stopped" in await bench.error("Grep", pattern="(a+)+$")


async def test_grep_finds_accents_however_they_are_encoded(bench, project, engine):
    project.write("nfc.txt", "un caf\u00e9 \ud55c\n"), project.write("nfd.txt", "un cafe\u0301 \u1112\u1161\u11ab\n")
    project.write("plain.txt", "un cafe\n")
    for pattern in ("caf\u00e9", "CAFE\u0301 ", "\ud55c$", "[u\u00fc]n (?<\u00e9>caf\u00e9+)", "(?<!\u00e0)caf\u00e9"):
        found = await bench.text("Grep", pattern=pattern, **{"-i": True})
        assert sorted(found.split()) == ["nfc.txt", "nfd.txt"], pattern
