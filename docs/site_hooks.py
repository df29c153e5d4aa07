"""Lets the site be built from pages that are written to be read in the repository too."""

import os
import re
from pathlib import Path
from typing import Any

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
TOP_PAGES = {
    ROOT / "README.md": "index.md",
    ROOT / "CONTRIBUTING.md": "contributing.md",
    ROOT / "CHANGELOG.md": "changelog.md",
}
LINK = re.compile(r"(?<=\]\()[^):#\s]+(?=[)#])")  # the path of a link that has no scheme


def on_files(files: Files, config: MkDocsConfig) -> None:
    """Add the pages at the repository's top, and a page for each other file that is linked to."""
    for path, name in TOP_PAGES.items():
        files.append(File.generated(config, name, content=path.read_text()))
    pages = [*TOP_PAGES, *DOCS.rglob("*.md")]
    linked = {(p.parent / link).resolve() for p in pages for link in LINK.findall(p.read_text())}
    for path in sorted(linked):
        if path.exists() and (name := _name_in_site(path)).startswith("source/"):
            files.append(File.generated(config, name, content=_listing(path)))


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    """Point each link at its target's place in the site. MkDocs reports those that have none."""
    name = page.file.src_uri
    if name.startswith("source/"):
        return markdown
    folder = ROOT if name in TOP_PAGES.values() else (DOCS / name).parent

    def moved(link: re.Match[str]) -> str:
        return os.path.relpath(_name_in_site((folder / link[0]).resolve()), Path(name).parent)

    return LINK.sub(moved, markdown)


class FenceDoctests(griffe.Extension):
    """Markdown would take a docstring's `>>>` for a quotation."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            text = obj.docstring.value
            obj.docstring.value = re.sub(r"(?m)^>>> .*(\n.+)*", r"```pycon\n\g<0>\n```", text)


def _name_in_site(path: Path) -> str:
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    # MkDocs leaves out what starts with a dot, such as .ci.
    return TOP_PAGES.get(path) or f"source/{os.path.relpath(path, ROOT).lstrip('.')}.md"


def _listing(path: Path) -> str:
    if path.is_dir():
        text = "\n".join(sorted(each.name for each in path.glob("[!._]*")))
    else:
        text = path.read_text()
    if path.suffix == ".md":
        return text
    return f"# {os.path.relpath(path, ROOT)}\n\n````{path.suffix[1:]}\n{text}\n````\n"
