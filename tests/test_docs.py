import dataclasses
import re
from pathlib import Path

import pytest

from sigmahat.pipeline.config import Study

ROOT = Path(__file__).parents[1]


def test_the_library_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {}
    for code in re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/library.md").read_text(), re.DOTALL
    ):
        exec(code, scope)
    assert scope["fit"].r2 > 0.7
    assert scope["joint"].shape == (5, 10, 5, 10)
    assert scope["again"].rank == scope["both"].rank


@pytest.mark.parametrize("name", Study.model_fields)
def test_the_config_reference_lists_every_key(name):
    top, *sections = (ROOT / "docs/config.md").read_text().split("\n## ")
    text = next((section for section in sections if section.startswith(f"{name}\n")), None)
    listed, kind = (
        re.findall(r"^\| `(\w+)`", text or top, re.MULTILINE),
        Study.model_fields[name].annotation,
    )
    if text is None:
        assert name in listed
    else:
        assert set(listed) == set(
            kind.__dataclass_fields__ if dataclasses.is_dataclass(kind) else kind.model_fields
        )
