"""The README, the manual, the demo and the notebooks all run."""

import re
import runpy
from pathlib import Path

import pytest

from docs import build_api
from tests.inference.accuracy.marks import may_be_far_off

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_of(page):
    """The page's Python blocks, each on the lines that it has in the page."""
    parts = re.split(r"^```python\n(.*?)^```$", page.read_text("utf-8"), flags=re.M | re.S)
    return "".join(
        f"\n{part}" if number % 2 else "\n" * part.count("\n") for number, part in enumerate(parts)
    )


@pytest.mark.long
@pytest.mark.parametrize("page", [p for p in PAGES if code_of(p).strip()], ids=lambda p: p.name)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    exec(compile(code_of(page), str(page), "exec"), names)
    assert names.keys() & {"ppl", "dist"}


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([\w./-]+\.\w+)[#)]", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_api_reference_is_current():
    assert build_api.PATH.read_text("utf-8") == build_api.reference(), "python -m docs.build_api"


@pytest.mark.long
@may_be_far_off
def test_the_demo_prints_both_summaries(capsys):
    runpy.run_path(str(ROOT / "examples/eight_schools.py"), run_name="__main__")
    assert capsys.readouterr().out.count("effect[H]") == 2
