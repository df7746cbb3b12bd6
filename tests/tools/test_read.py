import base64
import os
import re
import tracemalloc

import pytest

from capgraph.core.actions import Reads
from capgraph.core.facts import Facts
from capgraph.core.messages import Image
from tests.support.bench import PNG
from tests.support.components import need


async def test_a_range_says_where_to_go_on(bench, project):
    project.write("a.txt", "one\r\ntwo\r\nthree")
    assert await bench.text("Read", file_path="a.txt") == "     1\tone\n     2\ttwo\n     3\tthree"
    part = await bench.text("Read", file_path="a.txt", offset=2, limit=1.0)
    assert part == "     2\ttwo\n[The file goes on. Continue with offset 3.]"
    assert "has 3 lines" in await bench.error("Read", file_path="a.txt", offset=4)


async def test_lines_may_end_in_cr_alone(bench, project):
    path = project.write("mac.txt", b"one\rtwo\rthree\r")
    assert await bench.text("Read", file_path="mac.txt") == "     1\tone\n     2\ttwo\n     3\tthree"
    assert "CR alone" in await bench.text("Grep", pattern="two", output_mode="content")
    assert "line 2" in await bench.text("Edit", file_path="mac.txt", old_string="two\nthree", new_string="2\n3")
    assert path.read_bytes() == b"one\r2\r3\r"
    for updates in (1, 40_000):
        project.write("progress.log", b"1%\r" * updates + b"99%\ndone\n")
        assert (await bench.text("Read", file_path="progress.log")).endswith("     2\tdone")


async def test_paging_covers_a_large_file_in_results_that_never_spill(bench, project):
    lines = [f"{number} " + "x" * (number % 90) for number in range(5_000)]
    project.write("big.txt", "\n".join(lines))
    seen, more = [], [None, 1]
    while more:
        text = await bench.text("Read", file_path="big.txt", offset=int(more[1]))
        assert len(text) < 50_000
        seen += re.findall(r"\t(.*)", text)
        more = re.search(r"offset (\d+)", text)
    assert seen == lines


async def test_a_huge_line_is_cut_and_never_held(bench, project):
    with open(project.root / "huge.txt", "wb") as file:
        file.writelines([b"x" * 1_000_000] * 70 + [b"\nlast\n"])
    tracemalloc.start()
    text = await bench.text("Read", file_path="huge.txt")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    os.unlink(project.root / "huge.txt")
    assert "70,000,000 characters" in text and text.endswith("     2\tlast")
    assert peak < 20e6


async def test_one_line_alone_is_shown_much_further(bench, project):
    project.write("a.json", "x" * 30_000)
    assert "limit 1 shows more" in await bench.text("Read", file_path="a.json")
    assert await bench.text("Read", file_path="a.json", limit=1) == "     1\t" + "x" * 30_000


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *(("héllo 世界", name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-32")),
        *(
            ("héllo, 世界 and then enough of a sentence to tell its language", name)
            for name in ("utf-16-le", "utf-16-be")
        ),
        ("// 计算订单的总价", "gbk"),
        ("// これはテストです", "cp932"),
        ("// これはテストです", "euc-jp"),
        ("売上高,営業利益,経常利益", "cp932"),
        ("# 這是一個測試檔案，用來檢查編碼", "big5"),
        ('    print("读取配置文件")', "gbk"),
        ("이 함수는 설정 파일을 읽고 각 필드가 올바른지 확인합니다", "cp949"),
        ("Проверка файла настроек", "cp1251"),
        *((text, "utf-8") for text in ("pää", "§§", "да", "µΩ", "Հայ", "Łódź")),
        ("Grüße, café “x”", "cp1252"),
        ("# coding: koi8-r привет", "koi8-r"),
        ("# coding: hex é", "latin-1"),
    ],
)
async def test_encodings(bench, project, text, encoding):
    project.write("a.txt", text.encode(encoding))
    line, *notes = (await bench.text("Read", file_path="a.txt", offset=None)).split("\n")
    assert line == f"     1\t{text}"
    assert ["not UTF-8" in note for note in notes] == ([] if encoding.startswith("utf") else [True])


async def test_images_go_by_content_and_not_by_name(bench, project):
    project.write("picture", PNG)
    project.write("text.png", "words")
    project.write("vast.png", PNG[:8] + bytes(4_000_000))
    result = await bench.call("Read", file_path="picture")
    assert result.content == (Image("image/png", base64.b64encode(PNG).decode()),)
    assert "words" in await bench.text("Read", file_path="text.png")
    assert "could not be scaled" in await bench.error("Read", file_path="vast.png")


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("blob", "binary file of 3 bytes"),
        ("fifo", "is a pipe"),
        (os.devnull, "is a device"),
        (".", "is a folder"),
        ("blobs", "Did you mean blob?"),
        ("blob/inside", "Not a directory"),
        ("loop", "symbolic links"),
        ("dangling", "a link to nowhere, which does not exist"),
        ("a\0b", "NUL"),
    ],
)
async def test_what_is_not_text_is_named(bench, project, path, expected):
    project.write("blob", b"a\0b")
    os.mkfifo(project.root / "fifo")
    (project.root / "loop").symlink_to("loop")
    (project.root / "dangling").symlink_to("nowhere")
    assert expected in await bench.error("Read", file_path=path)


async def test_a_denied_name_is_not_suggested(bench, project):
    project.write("salaries.csv")
    bench.may_read = lambda path: not path.endswith("salaries.csv")
    assert "salaries" not in await bench.error("Read", file_path="salary.csv")


async def test_a_notebook_shows_cells_outputs_and_images(bench, project):
    outputs = [{"text": ["hi\n"]}, {"data": {"image/png": base64.b64encode(PNG).decode()}}]
    cells = [{"cell_type": "code", "id": "a1", "source": ["print('hi')"], "outputs": outputs}, {"cell_type": "raw"}]
    project.write("n.ipynb", {"cells": cells})
    result = await bench.call("Read", file_path="n.ipynb")
    assert result.text == "[code cell, id a1]\nprint('hi')\n[output]\nhi\n\n[raw cell, id cell-1]\n"
    assert isinstance(result.content[2], Image)
    assert "offset 2" in await bench.text("Read", file_path="n.ipynb", limit=1)
    project.write("n.ipynb", "{broken")
    shown = await bench.text("Read", file_path="n.ipynb")
    assert shown.startswith("     1\t{broken\n[The notebook is not valid JSON") and "line 1 column 2" in shown


async def test_a_pdf_is_read_by_pages(bench, project):
    need("pdftotext")
    font = "/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    objects = ["<</Type/Catalog/Pages 2 0 R>>", "<</Type/Pages/Kids[3 0 R 5 0 R]/Count 2>>"]
    for word in ("first", "second"):
        objects.append(f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 99 99]/Contents {len(objects) + 2} 0 R{font}>>")
        objects.append(f"<<>>stream\nBT /F 9 Tf 9 50 Td ({word}) Tj ET\nendstream")
    body = "".join(f"{number} 0 obj\n{each}\nendobj\n" for number, each in enumerate(objects, 1))
    project.write("a.pdf", f"%PDF-1.4\n{body}trailer\n<</Root 1 0 R>>\n%%EOF\n")
    assert await bench.text("Read", file_path="a.pdf") == "[page 1]\nfirst\n\n[page 2]\nsecond"
    assert await bench.text("Read", file_path="a.pdf", pages="2") == "[page 2]\nsecond"
    assert "no page 9" in await bench.error("Read", file_path="a.pdf", pages="9")
    assert "a range" in await bench.error("Read", file_path="a.pdf", pages="2-1")


@pytest.mark.spec("R45")
def test_a_path_has_one_form(bench, project, home):
    bench.facts = Facts(cwd=str(project.root / "src"))
    for written, meant in {"../a/./b": f"{project.root}/a/b", "~/x": f"{home}/x", "//srv//x": "/srv/x"}.items():
        assert bench.describe("Read", file_path=written) == (Reads(meant),)
