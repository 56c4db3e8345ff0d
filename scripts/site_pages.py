"""MkDocs hooks that make a site of pages that are written to be read in the repository.

The README becomes the home page, each source file or folder that a page links to gets a page, and
the commands' help fills docs/commands.md.
"""

import importlib
import os
import re
from pathlib import Path

import typer
import typer.cli
from mkdocs.structure.files import File, InclusionLevel

from envwire.cli.app import _COMMANDS

ROOT = Path(__file__).resolve().parents[1]
DOCS, README = ROOT / "docs", ROOT / "README.md"
LINK_TARGET = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")
COMMANDS_MARK = "<!-- commands -->"
LANGUAGES = {".py": "python", ".mjs": "javascript", ".json": "json", ".toml": "toml"}


def on_files(files, config):
    def add(path):
        """Give `path` a page, and likewise all that it links to outside docs/."""
        if path.is_relative_to(DOCS) or files.get_file_from_path(site_path(path)):
            return
        inclusion = InclusionLevel.INCLUDED if path == README else InclusionLevel.NOT_IN_NAV
        page = File.generated(config, site_path(path), content="", inclusion=inclusion)
        files.append(page)
        if path == README:
            page.content_string = relinked(path.read_text(), path, ROOT)
        elif path.is_dir():
            page.content_string = relinked(folder_page(path), path, path)
        else:
            page.content_string = source_page(path)

    def relinked(text, page, folder):
        def moved(match):
            target = (folder / match[0]).resolve()
            if not (target.exists() and target.is_relative_to(ROOT)):
                return match[0]  # MkDocs reports it.
            add(target)
            return os.path.relpath(site_path(target), Path(site_path(page)).parent)

        return LINK_TARGET.sub(moved, text)

    for page in list(files.documentation_pages()):
        text = relinked(page.content_string, DOCS / page.src_uri, (DOCS / page.src_uri).parent)
        if COMMANDS_MARK in text:
            text = text.replace(COMMANDS_MARK, commands())
        page.content_string = text
    add(README)


def site_path(path):
    if path == README:
        return "index.md"
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    return f"source/{path.relative_to(ROOT).as_posix()}.md"


def heading(path):
    return f"---\nsearch:\n  exclude: true\n---\n# `{path.relative_to(ROOT)}`\n\n"


def source_page(path):
    return (
        f"{heading(path)}``````{LANGUAGES.get(path.suffix, 'text')}\n{path.read_text()}\n``````\n"
    )


def folder_page(path):
    names = sorted(
        each.name
        for each in path.iterdir()
        if each.suffix in LANGUAGES or (each / "__init__.py").exists()
    )
    return heading(path) + "".join(f"- [`{name}`]({name})\n" for name in names)


def commands():
    sections = []
    for name, module in _COMMANDS.items():
        app = typer.Typer(add_completion=False)
        app.command(name)(getattr(importlib.import_module(f"envwire.cli.{module}"), name))
        command = typer.main.get_command(app)
        sections.append(
            typer.cli.get_docs_for_click(
                obj=command, ctx=typer.Context(command), indent=1, name=name, call_prefix="envwire"
            )
        )
    return "\n".join(sections)
