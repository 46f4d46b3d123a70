"""The manual's examples run, its command lines parse and its links lead somewhere."""

import multiprocessing
import re
import runpy
import shlex
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
NEEDS_VLLM = re.compile(r"^(from|import) vllm\b", re.M)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def blocks(page, language):
    """Each block's code, after the number of lines that precede it."""
    text = page.read_text(encoding="utf-8")
    for found in FENCE.finditer(text):
        if found[1] == language:
            yield text.count("\n", 0, found.start(2)), found[2]


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture(scope="module")
def child():
    """Examples register and patch ops, which other tests must not see."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


@each_page
def test_the_python_examples_run(page, child, tmp_path):
    script = ""
    for before, code in blocks(page, "python"):
        compile("\n" * before + code, str(page), "exec")
        if not NEEDS_VLLM.search(code):
            script += "\n" * (before - script.count("\n")) + code  # at the page's line numbers
    # In a file, because Triton reads a kernel's source.
    (tmp_path / f"{page.stem}_md.py").write_text(script, encoding="utf-8")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    start = "import os, runpy, flagops; flagops.disable(); os.chdir(folder); runpy.run_path(file)"
    names = {"folder": tmp_path, "file": str(tmp_path / f"{page.stem}_md.py")}
    child.submit(exec, start, names).result()


def command_lines(page):
    for _, code in blocks(page, "sh"):
        for line in code.replace("\\\n", " ").splitlines():
            if found := re.match(r"(\w+=\S+ +)*(\S*/)?flagops (.*)", line):
                yield shlex.split(found[3], comments=True)


@each_page
def test_the_command_lines_parse(page):
    parser = runpy.run_path(str(ROOT / "tools/record_surface.py"))["parser"]()
    for words in command_lines(page):
        end = words.index("--") if "--" in words else None  # the rest is for vLLM
        parser.parse_args(words[:end])


@each_page
def test_the_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken
