"""The manual's examples run, and its links lead somewhere."""

import re
import subprocess
import sys

import pytest
from helpers import ROOT, blocks_of

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These pages' examples need a cluster, slow imports or a test session, and run in their own tests.
RUN_ELSEWHERE = ("clusters", "integrations", "testing")


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks_of(p) and p.stem not in RUN_ELSEWHERE], ids=lambda p: p.stem
)
def test_examples_run(page, tmp_path):
    subprocess.run([sys.executable, "-c", "\n".join(blocks_of(page))], cwd=tmp_path, check=True)


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name} links to {target}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
                slugs = [
                    re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles
                ]
                assert anchor in slugs, f"{page.name} links to {target}#{anchor}"
