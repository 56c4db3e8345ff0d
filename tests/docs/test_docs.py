"""The manual's examples run, and its links lead somewhere."""

import re
import subprocess
import sys
import tomllib

import pytest
from helpers import ROOT, blocks_of

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These pages' examples need a cluster, slow imports or a test session, and run in their own tests.
RUN_ELSEWHERE = ("clusters", "integrations", "porting", "testing")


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
            if anchor and not anchor.startswith("envwire."):  # The site's build checks those.
                titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
                slugs = [
                    re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles
                ]
                assert anchor in slugs, f"{page.name} links to {target}#{anchor}"


def test_nothing_tells_users_to_install_envwire_from_an_index():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    folders = [*project["tool"]["setuptools"]["package-dir"].values(), "scripts", "examples"]
    sources = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    # The name may follow on the next line of a string. With `@ URL` after it, no index is asked.
    by_name = re.compile(r"""pip3? install(?:[\s'"]|f"|-[\w-]+)+envwire(?!(\[[^]]*\])? @)""")
    assert [path for path in (*PAGES, *sources) if by_name.search(path.read_text())] == []
