import re
from pathlib import Path

import pytest

SAMPLES = {
    f"{page.name} {index}": code
    for page in sorted((Path(__file__).parents[2] / "docs").glob("*.md"))
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", SAMPLES)
def test_sample_runs(name):
    names = {}
    exec(SAMPLES[name], names)
    assert "moekit" in names
