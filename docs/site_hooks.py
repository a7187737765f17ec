"""What MkDocs adds to docs/: the Markdown files of the repository's root, and each command's `--help`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page
from typer.main import get_command

from fiftyone_dualmem.cli import app

DOCS = Path(__file__).resolve().parent
ROOT_PAGES = {
    DOCS.parent / "README.md": "about.md",
    DOCS.parent / "CHANGELOG.md": "CHANGELOG.md",
    DOCS.parent / "CONTRIBUTING.md": "CONTRIBUTING.md",
}
_HELP_MARKER = "<!-- help -->"
_LINK = re.compile(r"\[(?P<text>[^\]]*)\]\((?P<path>[\w./-]+)(?P<anchor>#[\w-]+)?\)")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for path, name in ROOT_PAGES.items():
        files.append(File.generated(config, name, content=path.read_text(encoding="utf-8")))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    directory = DOCS.parent if page.file.src_uri in ROOT_PAGES.values() else DOCS
    markdown = _LINK.sub(lambda link: _to_site_link(link, directory), markdown)
    if _HELP_MARKER in markdown:
        return markdown.replace(_HELP_MARKER, "\n".join(_iterate_help_sections(get_command(app), "dualmem")))
    return markdown


def _to_site_link(link: re.Match[str], directory: Path) -> str:
    """Convert a repository link to a site link. A broken link is left unchanged, for MkDocs to report."""
    target = (directory / link["path"]).resolve()
    if not target.exists():
        return link[0]
    if target in ROOT_PAGES:
        path = ROOT_PAGES[target]
    elif target.is_relative_to(DOCS):
        path = target.relative_to(DOCS).as_posix()
    else:
        return f"{link['text']} (`{target.relative_to(DOCS.parent).as_posix()}` in the repository)"
    return f"[{link['text']}]({path}{link['anchor'] or ''})"


def _iterate_help_sections(command: Any, name: str) -> Iterator[str]:
    context = command.context_class(command, info_name=name, terminal_width=90)
    yield f"## {name}\n\n```text\n{command.get_help(context)}\n```\n"
    for subcommand_name, subcommand in getattr(command, "commands", {}).items():
        yield from _iterate_help_sections(subcommand, f"{name} {subcommand_name}")
