"""MkDocs' hooks. They make a site of the repository's Markdown, which stays readable where it lies.

A source file or a folder that a page links to gets a page of its own. On the pages of the
reference, each link in a line that ends with `<!-- entries -->` is followed by that file's entries.
"""

import os
import re
from pathlib import Path

from griffe import GriffeLoader, Module
from headers import entries_of_header
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("docs/reference/*.md")]
LINK = re.compile(r"(?<=\]\()[\w./-]+(?=\))")
LANGUAGES = {".cu": "cuda", ".cuh": "cuda", ".h": "cpp", ".hpp": "cpp", ".supp": "text"}


def name_of(path: Path) -> str:
    return path.relative_to(ROOT).as_posix()


def source_at(link: str, page: Path) -> Path | None:
    """What a link names, if that is there and is neither a page nor a picture."""
    path = Path(os.path.normpath(page.parent / link))
    return path if path.exists() and path.suffix not in (".md", ".svg") else None


def shown(source: Path) -> str:
    """A file's text. For a folder, that of each file, or only the name of one that is binary."""
    if source.is_dir():
        files = (it for it in sorted(source.rglob("*")) if "__pycache__" not in it.parts)
        return "".join(
            f"## `{it.relative_to(source)}`\n\n{shown(it)}" for it in files if it.is_file()
        )
    text = source.read_text(errors="replace")
    if "\0" in text:
        return f"A binary file of {source.stat().st_size:,} bytes.\n\n"
    return f"````{LANGUAGES.get(source.suffix, source.suffix[1:])}\n{text}\n````\n\n"


def entries_of_module(source: Path) -> str:
    """The names of `__all__`, and those that are exported by `import name as name`."""
    path = ".".join(source.parent.relative_to(ROOT / "python").parts)
    module = GriffeLoader(search_paths=[ROOT / "python"]).load(path, try_relative_path=False)
    assert isinstance(module, Module)
    names = {
        *map(str, module.exports or ()),
        *re.findall(r"import (\w+) as \1", source.read_text()),
    }
    members = [module[name] for name in sorted(names)]
    classes = [it for it in members if it.is_class and not it.bases]  # Others may only override.
    methods = [it for each in classes for it in each.functions.values()]
    for each in members + [it for it in methods if not it.name.startswith("_")]:
        if not each.docstring:
            raise PluginError(f"{each.path} is public, and has no docstring")
    members.sort(key=lambda it: (it.is_class, it.name.endswith("Error")))
    return "".join(f"::: {path}.{each.name}\n\n" for each in members)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for path in *PAGES, *ROOT.glob("docs/*.svg"):
        files.append(File.generated(config, name_of(path), abs_src_path=str(path)))
    linked = {source_at(link, page) for page in PAGES for link in LINK.findall(page.read_text())}
    for source in sorted(filter(None, linked)):
        text = f"---\nsearch: {{exclude: true}}\n---\n# {name_of(source)}\n\n{shown(source)}"
        files.append(File.generated(config, f"{name_of(source)}.source.md", content=text))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    path = ROOT / page.file.src_uri
    if path not in PAGES:
        return markdown

    def with_entries(line: re.Match[str]) -> str:
        text = line[1] + "\n\n"
        for source in filter(None, (source_at(link, path) for link in LINK.findall(line[1]))):
            is_python = source.suffix == ".py"
            text += (entries_of_module if is_python else entries_of_header)(source)
        return text

    def to_source_page(link: re.Match[str]) -> str:
        return link[0].rstrip("/") + ".source.md" if source_at(link[0], path) else link[0]

    markdown = LINK.sub(
        to_source_page, re.sub(r"(?m)^(.*) <!-- entries -->$", with_entries, markdown)
    )
    # In a table GitHub needs a bar in code escaped, and Python-Markdown would show the backslash.
    return markdown.replace("\\|", "|")
