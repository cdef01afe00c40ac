"""The manual's code runs, and its links lead somewhere."""

import re
import sys

import pytest

from tests.launch import ROOT, run_commands

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    """The page's Python blocks as one script. A fragment that cannot run is marked `python notest`."""
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path):
    (tmp_path / "page.py").write_text(code_of(page))
    (finished,) = run_commands([([sys.executable, "page.py"], {})], cwd=tmp_path, check=False)
    assert finished.code == 0, finished.output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_tutorial_goes_as_it_says(project):
    page = (ROOT / "docs" / "tutorial.md").read_text()
    data, script, edit, *_ = re.findall(r"^```python.*?\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    (project.folder / "train.py").write_text(script.replace("def ", edit.partition("def ")[0] + "def "))
    project.run("-c", data)
    assert [project.run("train.py").hit for _ in range(2)] == [False, True]
    project.run("-c", data.replace("a.npy", "b.npy"))
    assert project.run("train.py").changed == {"files of argument folder"}
