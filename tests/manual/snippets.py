"""The code blocks of the README and the manual. CONTRIBUTING.md lists the marks that they take."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"(?ms)^(?:<!-- ([a-z ]+): ([^\n]+) -->\n)?```(\w*)\n(.*?)^```$")
COMMANDS = 'python() { "$PYTHON" "$@"; }; fusejit() { python -m fusejit "$@"; }\n'


@dataclass
class Snippet:
    page: Path
    line: int
    mark: str
    detail: str
    language: str
    code: str

    @property
    def needs(self):
        return self.detail.split(", ") if self.mark == "needs" else []

    @property
    def is_run(self):
        return self.language in ("python", "sh") and self.mark in ("", "needs")

    @property
    def is_compiled(self):
        return self.language in ("c", "cpp") and not self.mark


def snippets_of(page):
    text = page.read_text()
    return [
        Snippet(page, text.count("\n", 0, block.start(4)) + 1, *block.groups(default=""))
        for block in BLOCK.finditer(text)
    ]


def follow(snippets, folder, variables):
    """Does what a reader of the page would: in order, in one folder and one interpreter."""
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables, PYTHON=sys.executable)
    names, output = {"__name__": "__main__"}, None
    for each in snippets:
        if each.mark == "file":
            Path(each.detail).parent.mkdir(exist_ok=True)
            Path(each.detail).write_text(each.code)
        elif each.mark == "output":
            assert output is None or each.code in output, f"{each.page}:{each.line}: {output}"
        elif not each.is_run or ("gpu" in each.needs and not variables["CUDA_VISIBLE_DEVICES"]):
            output = None
        elif each.language == "python":
            exec(compile("\n" * (each.line - 1) + each.code, each.page, "exec"), names)
        else:
            command = ["bash", "-euo", "pipefail", "-c", COMMANDS + each.code]
            done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
            output = done.stdout
            assert done.returncode == 0, f"{each.page}:{each.line}: {output}"


def as_one_source(snippets):
    """A snippet that defines no function becomes the body of one."""
    text = ""
    for number, each in enumerate(snippets):
        code = f'#line {each.line} "{each.page}"\n{each.code}'
        if not re.search(r"(?m)^(static void|int) \w+\(.*\) \{$", code):
            text += "".join(re.findall(r"(?m)^#include .*\n", code))
            code = f"void snippet{number}(void) {{\n{re.sub(r'(?m)^#include .*', '', code)}}}\n"
        text += code
    return text
