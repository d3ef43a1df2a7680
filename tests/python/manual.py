"""The manual's pages and samples. A `python` block stands alone; a `py` block needs a model."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def samples(language):
    block = re.compile(rf"```{language}\n(.*?)```", re.DOTALL)
    return {
        f"{page.name} {index}": code
        for page in PAGES
        for index, code in enumerate(block.findall(page.read_text()))
    }


def sample_with(words):
    (code,) = (code for code in samples("py").values() if words in code)
    return code
