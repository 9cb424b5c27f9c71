import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples_run_and_their_own_checks_hold(name, tmp_path):
    script = tmp_path / "example.py"
    script.write_text(EXAMPLES[name], "utf-8")
    assert runpy.run_path(str(script))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", prose):
        target = page.parent / path
        assert target.exists()
        if anchor:
            assert f"# {anchor.replace('-', ' ')}\n" in target.read_text("utf-8").lower().replace(
                "-", " "
            )
