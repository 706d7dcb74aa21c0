"""The manual: its tutorial runs, its reference is current, and its links lead somewhere."""

import re
import runpy
import shlex
from pathlib import Path

import pandas as pd
import pytest
from markdown_it import MarkdownIt

from fedad.cli import main
from fedad.config import keys

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md")])


def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def test_the_tutorial_runs_and_writes_the_files_that_it_names(tmp_path, monkeypatch):
    tutorial = ROOT / "docs/tutorial.md"
    script = "".join(token.content for token in parse(tutorial) if token.info == "sh")
    monkeypatch.chdir(tmp_path)
    for line in script.replace("\\\n", "").splitlines():
        program, *words = shlex.split(line)
        words = [str(next(Path().glob(word))) if "*" in word else word for word in words]
        assert (program, main(words)) == ("fedad", 0), line

    named = re.findall(r"`((?:prepared|runs)/\S+)`", tutorial.read_text(encoding="utf-8"))
    assert named
    assert [name for name in named if not Path(name).is_file()] == []
    results = pd.read_csv("runs/study/report/tables/results.csv")
    assert len(results) == 2
    assert results["Notes"].str.contains("synthetic").all()


def test_the_reference_is_current():
    for path, text in runpy.run_path(str(ROOT / "scripts/reference.py"))["pages"]().items():
        assert path.read_text(encoding="utf-8") == text, "run `python scripts/reference.py`"


def test_every_setting_is_in_the_reference():
    page = (ROOT / "docs/settings.md").read_text(encoding="utf-8")
    settings = {key for key in keys.KEYS if not key.endswith((".name", "._target_", ".args"))}
    assert settings - set(re.findall(r"^\| `([\w.]+)[`=]", page, re.MULTILINE)) == set()


def anchors(page):
    """As GitHub makes them from the headings."""
    tokens = parse(page)
    titles = (tokens[at + 1].content for at, t in enumerate(tokens) if t.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    inline = (child for token in parse(page) for child in token.children or ())
    links = filter(None, (child.attrGet("href") or child.attrGet("src") for child in inline))
    broken = []
    for link in (link for link in links if "://" not in link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []
