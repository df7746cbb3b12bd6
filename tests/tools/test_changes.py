import asyncio
import json
import os
import random
import struct
import subprocess

import pytest

from capgraph.core.facts import Facts
from tests.support.components import need

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 40))


async def edit(bench, old, new, **more):
    return await bench.call("Edit", file_path="a.txt", old_string=old, new_string=new, **more)


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "gbk"])
async def test_encoding_line_ends_and_mode_are_kept(bench, project, encoding, end):
    path = project.write("a.txt", f"你好{end}世界{end}".encode(encoding))
    path.chmod(0o751)
    await edit(bench, "好\n世", "们\n新的\n世")
    assert path.read_bytes() == f"你们{end}新的{end}世界{end}".encode(encoding)
    await bench.text("Write", file_path="a.txt", content="再见\n")
    assert path.read_bytes() == f"再见{end}".encode(encoding)
    assert path.stat().st_mode & 0o7777 == 0o751
    assert os.listdir(project) == ["a.txt"]


async def test_no_byte_outside_the_match_changes(bench, project):
    pieces = [
        b"a",
        b"\n",
        b"\r\n",
        b"\r",
        b"\xe9",
        b"\x81",
        "é".encode(),
        "世界".encode(),
        "世界".encode("gbk"),
        b"\x87\x90",
    ]
    for seed in range(ROUNDS):
        chooser = random.Random(seed)
        before, after = (b"".join(chooser.choices(pieces, k=chooser.randrange(8))) for _ in range(2))
        path = project.write("a.txt", before + b" OLD " + after)
        bench.facts = Facts(cwd=bench.cwd)
        result = await edit(bench, "OLD", "NEW")
        assert path.read_bytes() == before + b" NEW " + after, (seed, result)


async def test_mixed_line_ends_follow_the_edited_line(bench, project):
    path = project.write("a.txt", b"x\r\ny\nx\n")
    await edit(bench, "x", "1\n\\1", replace_all=True)
    assert path.read_bytes() == b"1\r\n\\1\r\ny\n1\n\\1\n"
    await edit(bench, "\r\n", "\n", replace_all=True)
    assert b"\r" not in path.read_bytes()


@pytest.mark.parametrize(
    ("content", "old", "new", "expected"),
    [
        (b"a\nb\na\n", "a", "c", "2 times, first at lines 1 and 3"),
        (b"aaa", "aa", "b", "2 times"),
        (b"x\n\tif a:\n", "    if a:", "b", "line 2 differs from it only in whitespace"),
        (b"abc", "     1\tabc", "b", "line number"),
        (b"abc", "z", "b", "not in the file"),
        (b"abc", "a", "a", "the same"),
        (b"abc", "", "b", "the file is not"),
        (b"a\0", "a", "b", "binary"),
        (b"caf\xe9", "caf", "世", "cp1252, has no"),
        (b"\xff\xfea\0b", "a", "b", "binary"),
    ],
)
async def test_a_refused_edit_leaves_the_file(bench, project, content, old, new, expected):
    path = project.write("a.txt", content)
    result = await edit(bench, old, new)
    assert result.is_error and expected in result.text
    assert path.read_bytes() == content


async def test_a_file_that_changed_since_it_was_read_is_refused(bench, project):
    path = project.write("a.txt", "one two")
    await bench.text("Read", file_path="a.txt")
    times = path.stat()
    path.write_text("one TWO")
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert "changed since" in (await edit(bench, "one", "1", replace_all=True)).text
    assert "changed since" in await bench.error("Write", file_path="a.txt", content="")
    await bench.text("Read", file_path="a.txt", limit=1)
    path.touch()
    await edit(bench, "one", "1")
    await edit(bench, "TWO", "2")
    assert path.read_text() == "1 2"


async def test_reading_part_of_a_file_does_not_let_a_model_write_over_it(bench, project):
    bench.direct = False
    path = project.write("a.txt", "one\ntwo\nthree\n")
    for page in ({"limit": 1}, {"offset": 3}):
        await bench.text("Read", file_path="a.txt", **page)
        assert "you have not read it all" in await bench.error("Write", file_path="a.txt", content="")
    for old, new in (("one", "1"), ("two", "2")):
        assert not (await edit(bench, old, new, replace_all=True)).is_error
    assert "you have not read it all" in await bench.error("Write", file_path="a.txt", content="")
    assert path.read_text() == "1\n2\nthree\n"
    await bench.text("Read", file_path="a.txt", limit=2)
    await bench.text("Read", file_path="a.txt", offset=3)
    await bench.text("Write", file_path="a.txt", content="x")
    assert path.read_text() == "x"


async def test_a_model_must_read_a_file_before_it_writes_over_it(bench, project):
    bench.direct = False
    path = project.write("a.txt", "one\ntwo\n")
    project.write("empty", "")
    await edit(bench, "one", "1")
    assert "past the end" in await bench.error("Read", file_path="a.txt", offset=9)
    assert "you have not read it" in await bench.error("Write", file_path="a.txt", content="")
    assert path.read_text() == "1\ntwo\n"
    await bench.text("Read", file_path="a.txt")
    for name in ("a.txt", "a.txt", "empty", "new", "new"):
        await bench.text("Write", file_path=name, content="x")


async def test_an_edit_applies_after_a_formatter_changed_another_line(bench, project):
    path = project.write("a.txt", "a\nb\nc=1\n")
    await bench.text("Read", file_path="a.txt")
    path.write_text("a\nb\nc = 1\n")
    await edit(bench, "b", "B")
    assert path.read_text() == "a\nB\nc = 1\n"
    assert "changed since" in await bench.error("Write", file_path="a.txt", content="a\nB\nc=1\n")


@pytest.mark.parametrize("links", [0, 1])
async def test_links_attributes_and_the_acl_are_kept(bench, project, links):
    path = project.write("a.txt", "old text")
    others = [project.root / f"link{number}" for number in range(links)]
    for other in others:
        os.link(path, other)
    entries = (1, 6, -1), (2, 6, 4321), (4, 0, -1), (16, 6, -1), (32, 0, -1)  # user 4321 may write, the group nothing
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    attributes = {"user.origin": b"here", "system.posix_acl_access": acl}
    for name, value in attributes.items():
        os.setxattr(path, name, value)
    for old, new in (("old text", "a much longer text"), ("a much longer text", "new")):
        await edit(bench, old, new)
        assert {file.read_text() for file in (path, *others)} == {new}
        assert {name: os.getxattr(path, name) for name in attributes} == attributes


@pytest.mark.parametrize("name", ["x" * 255, "文" * 85, "😀" * 63])
async def test_the_longest_names_can_be_written(bench, project, name):
    await bench.text("Write", file_path=name, content="a")
    await bench.text("Edit", file_path=name, old_string="a", new_string="b")
    assert (project.root / name).read_text() == "b"


@pytest.mark.parametrize("padding", [0, 200_000], ids=["at the start", "after a megabyte"])
@pytest.mark.parametrize(
    ("word", "encoding"),
    [("订单", "gbk"), ("計算訂單的總價", "big5"), ("顧客名", "cp932"), ("café", "cp1252")],
)
async def test_an_edit_never_mixes_encodings(bench, project, word, encoding, padding):
    text = "pass  \n" * padding + f"x = '{word}'\ny = 1\n"
    path = project.write("a.txt", text.encode(encoding))
    shown = await bench.text("Read", file_path="a.txt", offset=padding + 1)
    assert word in shown and "not UTF-8" in shown
    unsure = await edit(bench, "y = 1", f"y = '{word}'")
    if unsure.is_error:
        assert "include some of it in old_string" in unsure.text
        await edit(bench, f"{word}'\ny = 1", f"{word}'\ny = '{word}'")
    assert path.read_bytes() == text.replace("y = 1", f"y = '{word}'").encode(encoding)


@pytest.mark.parametrize("word", ["目录", "系统", "学校"])
async def test_chinese_is_not_added_to_gbk_that_is_valid_utf8_too(bench, project, word):
    before = f"x = '{word}'\ny = 1\n".encode("gbk")
    path = project.write("a.txt", before)
    assert "would mix two encodings" in (await edit(bench, "y = 1", f"y = '{word}'")).text
    await edit(bench, "y = 1", "y = 2")
    assert path.read_bytes() == before.replace(b"y = 1", b"y = 2")


async def test_a_long_edit_in_a_repetitive_file_with_crlf(bench, project):
    path = project.write("a.txt", b"x = 1\r\n" * 150_000 + b"end\r\n")
    await edit(bench, "x = 1\n" * 2_000 + "end", "y\nz")
    assert path.read_bytes() == b"x = 1\r\n" * 148_000 + b"y\r\nz\r\n"
    assert "line 146001 differs" in (await edit(bench, "x  = 1\n" * 2_000 + "y", "")).text


async def test_writing_creates_folders_and_says_what_it_replaced(bench, project):
    assert await bench.text("Write", file_path="x/y.txt", content="a\nb\n") == "x/y.txt: created with 2 lines."
    bench.facts = Facts(cwd=bench.cwd)
    assert await bench.text("Write", file_path="x/y.txt", content="c") == "x/y.txt: replaced 2 lines with 1 line."
    assert "does not exist" in (await edit(bench, "a", "b")).text
    await edit(bench, "", "new")
    assert (project.root / "a.txt").read_text() == "new"


async def test_only_a_regular_writable_file_is_replaced(bench, project):
    target = project.write("target", "kept")
    (project.root / "link").symlink_to(target)
    (project.root / "dangling").symlink_to("absent")
    os.mkfifo(project.root / "fifo")
    target.chmod(0o444)
    cases = {
        "link": "symbolic link",
        "dangling": "symbolic link",
        "fifo": "a pipe",
        ".": "a folder",
        "target": "read-only",
    }
    for name, expected in cases.items():
        assert expected in await bench.error("Write", file_path=name, content="x")
    assert target.read_text() == "kept" and not (project.root / "absent").exists()


async def test_a_failed_write_loses_nothing(bench, project, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path = project.write("a.txt", "kept")
    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in await bench.error("Write", file_path="a.txt", content="x")
    assert path.read_text() == "kept" and os.listdir(project) == ["a.txt"]


async def test_simultaneous_edits_all_land(bench, project):
    path = project.write("a.txt", "".join(f"<{number}>" for number in range(20)))
    await asyncio.gather(*(edit(bench, f"<{number}>", "x") for number in range(20)))
    assert path.read_text() == "x" * 20


def test_git_applies_every_preview(bench, project):
    git = need("git")
    for seed in range(ROUNDS):
        chooser = random.Random(seed)
        old = [chooser.choice("abcdef") for _ in range(chooser.randrange(30))]
        new = [*old]
        for _ in range(chooser.randint(1, 3)):
            at = chooser.randint(0, len(new))
            new[at : at + chooser.randrange(3)] = chooser.choices("xyz", k=chooser.randrange(3))
        before, after = ("\n".join(lines) + chooser.choice(["", "\n"]) for lines in (old, [*new]))
        if before != after:
            path = project.write("a.txt", before.encode())
            diff = bench.preview("Write", file_path="a.txt", content=after)
            assert path.read_text() == before
            subprocess.run([git, "apply", "--unidiff-zero", "-"], input=diff, text=True, cwd=project, check=True)
            assert path.read_text() == after, seed


def test_previews_of_a_new_file_and_of_a_failing_edit(bench):
    assert bench.preview("Write", file_path="n", content="x\n") == "--- /dev/null\n+++ b/n\n@@ -0,0 +1,1 @@\n+x\n"
    assert bench.preview("Edit", file_path="n", old_string="a", new_string="b") is None


async def test_notebook_cells(bench, project):
    def saved(*cells):
        return json.dumps({"cells": cells, "metadata": {"作者": 1}, "nbformat_minor": 5}, indent=1, ensure_ascii=False)

    async def change(**arguments):
        return await bench.call("NotebookEdit", notebook_path="n.ipynb", **{"new_source": ""} | arguments)

    code = {"cell_type": "code", "execution_count": 3, "id": "a", "metadata": {}, "outputs": [{}], "source": []}
    path = project.write("n.ipynb", (saved(code) + "\n").encode())
    await change(cell_id="a", new_source="x\ny")
    assert path.read_text() == saved(code | {"execution_count": None, "outputs": [], "source": ["x\n", "y"]}) + "\n"
    await change(cell_id="cell-0", edit_mode="insert", cell_type="markdown", new_source="# 题")
    assert "The cells are: a, " in (await change(cell_id="nope")).text
    assert "Give a cell_id" in (await change()).text
    await change(cell_id="a", edit_mode="delete")
    (cell,) = json.loads(path.read_text())["cells"]
    assert cell.pop("id") and cell == {"cell_type": "markdown", "metadata": {}, "source": ["# 题"]}


async def test_common_slips_are_named_or_taken_as_meant(bench, project):
    project.write("a.md", "first\nIt’s “so”\n")
    said = await bench.error("Edit", file_path="a.md", old_string='It\'s "so"', new_string="x", replace_all=None)
    assert "line 2 differs from it only in curly and straight quotes" in said
    project.write("b.md", "first\ncafe\u0301\n")
    said = await bench.error("Edit", file_path="b.md", old_string="caf\u00e9", new_string="x")
    assert "line 2 differs from it only in how accents are encoded" in said
    project.write("n.ipynb", {"cells": [{"id": "a"}]})
    assert "deleted" in await bench.text("NotebookEdit", notebook_path="n.ipynb", cell_id="a", edit_mode="delete")
