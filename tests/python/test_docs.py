import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SAMPLES = {
    f"{page.name} {index}": code
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", SAMPLES)
def test_sample_runs(name):
    names = {}
    exec(SAMPLES[name], names)
    assert "moekit" in names


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda page: page.name
)
def test_links_and_make_targets_exist(page):
    text = page.read_text()
    for link in re.findall(r"]\(([^)#]+)", text):
        assert (page.parent / link).exists()
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:^|`)make ([a-z-]+)", text, re.MULTILINE)) <= set(targets)
