import multiprocessing
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from snippets import PAGES, ROOT, as_one_source, follow, snippets_of

SNIPPETS = {str(page.relative_to(ROOT)): snippets_of(page) for page in PAGES}
ALL = [each for page in SNIPPETS.values() for each in page]

# This process may have initialised CUDA, after which a fork of it could not.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["torch", "pytest"])


def cases():
    for page, snippets in SNIPPETS.items():
        if any(each.is_run and "gpu" not in each.needs for each in snippets):
            yield page, "cpu"
        if any(each.is_run and (each.language == "python" or each.needs) for each in snippets):
            yield pytest.param(page, "gpu", marks=pytest.mark.gpu)


@pytest.mark.parametrize(("page", "place"), [*cases()])
def test_a_reader_can_follow_the_page(page, place, tmp_path):
    for module in {name for each in SNIPPETS[page] for name in each.needs} - {"gpu"}:
        if place == "gpu" and not find_spec(module):
            pytest.skip(f"{module} is not installed")
    variables = os.environ | {
        "CUDA_VISIBLE_DEVICES": os.getenv("CUDA_VISIBLE_DEVICES", "0") if place == "gpu" else "",
        "HF_HUB_OFFLINE": "1",
        "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path if path),
    }
    if place == "gpu":  # Some pages count what is compiled.
        variables["FUSEJIT_CACHE_DIR"] = str(tmp_path / "cache")
    reader = FORKS.Process(target=follow, args=(SNIPPETS[page], tmp_path, variables))
    reader.start()
    reader.join(timeout=300)
    status = reader.exitcode
    reader.kill()
    assert status == 0, "the captured standard error names the line"


@pytest.mark.parametrize(
    ("language", "compiler"), [("c", "gcc -xc -std=c99 -Werror"), ("cpp", "g++ -xc++ -std=c++20")]
)
def test_the_snippets_compile(language, compiler):
    snippets = [each for each in ALL if each.is_compiled and each.language == language]
    assert len(snippets) > 5
    given = Path(__file__).with_name("given.h" if language == "c" else "given.hpp")
    toolkit = Path(os.getenv("CUDA_HOME", "/usr/local/cuda"))
    folders = f"-I{ROOT / 'include'}", f"-isystem{toolkit / 'include'}"
    command = [*compiler.split(), *folders, "-include", given, "-fsyntax-only", "-"]
    subprocess.run(command, input=as_one_source(snippets), text=True, check=True)


def test_every_snippet_is_checked_or_says_why_not():
    for page in PAGES:
        assert page.read_text().count("```") == 2 * len(snippets_of(page)), page
    unchecked = [
        f"{each.page}:{each.line}"
        for each in ALL
        if not (each.is_run or each.is_compiled or each.language == "text")
        and each.mark not in ("file", "not run")
    ]
    assert unchecked == []
    assert sum(each.mark == "not run" for each in ALL) < len(ALL) / 6
