"""The config reference: `python docs/config_reference.py > docs/config.md`."""

import inspect
from typing import Any

import yaml
from pydantic.fields import FieldInfo

from sigmahat.study.config.sections import IDLE, Section
from sigmahat.study.config.study import Study

_OPENING = """\
# Config reference

<!-- Generated: python docs/config_reference.py > docs/config.md -->

A study is one YAML file. Only `name` and `data` are required. It is checked before any job starts,
and a mistake is named with the nearest valid choice. Paths are relative to the folder where you
run. [Your own data and model](data.md) explains `data` and `model`.

```yaml
name: leaves
data: {source: leaves.csv, target: species}
model:
  source: networks.py:make
  options: {width: 64}
training: {l2: 0.003, steps: 5000}
bootstrap: {replicates: 50}
delta: {repetitions: 4, estimators: [opg, jackknife]}
```"""


def reference() -> str:
    fields = Study.model_fields
    sections = {
        name: field.annotation
        for name, field in fields.items()
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
    }
    sections = dict(sorted(sections.items(), key=lambda item: item[0] in IDLE))
    parts = [_OPENING, _table({k: field for k, field in fields.items() if k not in sections})]
    for name, section in sections.items():
        parts += [
            f"## {name}",
            inspect.cleandoc(section.__doc__ or ""),
            _table(section.model_fields),
        ]
    return "\n\n".join(filter(None, parts))


def _table(fields: dict[str, FieldInfo]) -> str:
    rows = (f"| `{k}` | {_default(field)} | {field.description} |" for k, field in fields.items())
    return "\n".join(["| Key | Default | Meaning |", "|---|---|---|", *rows])


def _default(field: FieldInfo) -> str:
    value: Any = None if field.is_required() else field.get_default(call_default_factory=True)
    if value in (None, [], {}):
        return ""
    return f"`{yaml.safe_dump([value], default_flow_style=True).strip()[1:-1]}`"


if __name__ == "__main__":
    print(reference())
