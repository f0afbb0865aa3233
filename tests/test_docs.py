"""The manual's examples run, its links resolve, and it lists every public name."""

import re
from pathlib import Path

import pytest

import tapwise as tw

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def extract_examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(extract_examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for example in extract_examples(page):
        exec(compile(example, page.name, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_manual_names_every_recipe_and_public_name():
    algorithms, reference = (
        (ROOT / f"docs/{name}.md").read_text() for name in ("algorithms", "api")
    )
    assert [name for name in tw.RECIPES if f"`{name}" not in algorithms] == []
    assert [name for name in {*tw.__all__} - {*tw.RECIPES} if f"{name}" not in reference] == []
