"""A griffe extension that prepares docstrings for the API reference, and checks them.

The check logs a warning for each public argument or dataclass field that is not documented.
`mkdocs build --strict` fails on any warning.
"""

import logging
import re
from pathlib import Path

import griffe

DOCS = Path(__file__).resolve().parents[1] / "docs"
# An entry of the reference: a name, and the indented options below it.
ENTRY = re.compile(r"^::: envwire\.([\w.]+)\n((?: .*\n)*)", re.MULTILINE)
PAGE = re.compile(r"(?<![\w/`(\[])docs/([\w-]+\.md(?:#[\w-]+)?)")

log = logging.getLogger("mkdocs.plugins.site_docstrings")


class Reference(griffe.Extension):
    def on_attribute_instance(self, *, node, attr, agent, **_):
        """Use the comment at the end of an attribute's line as its docstring."""
        line = agent.code.splitlines()[node.end_lineno - 1].encode()  # Offsets count bytes.
        comment = line[node.end_col_offset :].decode().strip()
        if attr.docstring is None and re.match(r"# (?!noqa|type:)", comment):
            attr.docstring = griffe.Docstring(comment[2:], parent=attr)
        if "instance-attribute" in attr.labels and "class-attribute" not in attr.labels:
            attr.value = None  # What `__init__` assigns is no default, and shows private parts.

    def on_instance(self, *, obj, **_):
        """Turn each mention of a page, such as docs/faults.md, into a link."""
        if obj.docstring is not None:
            obj.docstring.value = PAGE.sub(r"[\g<0>](\1)", obj.docstring.value)

    def on_class(self, *, cls, **_):
        """Move each entry of an Attributes section to that attribute, so that it shows once."""
        sections = cls.docstring.parsed if cls.docstring else []
        for section in [s for s in sections if isinstance(s, griffe.DocstringSectionAttributes)]:
            for entry in [e for e in section.value if e.name in cls.members]:
                member = cls.members[entry.name]
                member.docstring = griffe.Docstring(entry.description, parent=member)
                section.value.remove(entry)
            if not section.value:
                sections.remove(section)

    def on_package(self, *, pkg, **_):
        """Check every entry of the reference."""
        for page in DOCS.glob("api*.md") if pkg.name == "envwire" else ():
            for path, options in ENTRY.findall(page.read_text()):
                for name in undocumented(pkg[path], "merge_init_into_class: true" in options):
                    log.warning("%s: the docstring leaves out `%s`.", page.name, name)


def undocumented(obj, has_public_constructor=False):
    """Yield the path of each argument or field that a function or class does not document.

    A class's constructor counts only if the reference shows it. Users do not construct the others.
    """
    if obj.is_function:
        yield from (f"{obj.path}({name})" for name in arguments(obj) - documented(obj))
    elif obj.is_class:
        known = documented(obj)
        if has_public_constructor and (init := obj.all_members.get("__init__")):
            missing = arguments(init) - known - documented(init)
            yield from (f"{obj.path}({name})" for name in missing)
        for name, member in obj.members.items():
            if name.startswith(("_", "test_")):  # The arguments of a test are pytest's fixtures.
                continue
            yield from undocumented(member)
            is_field = member.is_attribute and "dataclass" in obj.labels
            if is_field and name not in known and member.docstring is None:
                yield member.path


def arguments(function):
    return {parameter.name for parameter in function.parameters} - {"self", "cls"}


def documented(obj):
    """Return the names in a docstring's Args and Attributes sections."""
    kinds = (griffe.DocstringSectionParameters, griffe.DocstringSectionAttributes)
    sections = obj.docstring.parse("google", warnings=False) if obj.docstring else ()
    return {e.name.lstrip("*") for s in sections if isinstance(s, kinds) for e in s.value}
