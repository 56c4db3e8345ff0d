"""Has the API reference read fields as the source documents them."""

import re

import griffe


class Fields(griffe.Extension):
    def on_attribute_instance(self, *, node, attr, agent, **_):
        """Take the comment at the end of an attribute's line for its docstring."""
        line = agent.code.splitlines()[node.end_lineno - 1].encode()  # Offsets count bytes.
        comment = line[node.end_col_offset :].decode().strip()
        if attr.docstring is None and re.match(r"# (?!noqa|type:)", comment):
            attr.docstring = griffe.Docstring(comment[2:], parent=attr)
        if "instance-attribute" in attr.labels and "class-attribute" not in attr.labels:
            attr.value = None  # What `__init__` assigns is no default, and shows private parts.

    def on_class_instance(self, *, cls, **_):
        """Make a list of a docstring's `field: meaning` lines, which Markdown would join."""
        if cls.docstring is not None:
            cls.docstring.value = re.sub(r"(?m)^([a-z_]+): ", r"- `\1`: ", cls.docstring.value)
