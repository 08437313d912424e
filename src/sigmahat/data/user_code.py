"""Load a function from a user's Python file."""

import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sigmahat.core.choices import require_choice


def load_function(file: Path, name: str) -> Callable[..., Any]:
    spec = importlib.util.spec_from_file_location(f"sigmahat_user_{file.stem}", file)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(file.resolve().parent))  # so that it can import the files beside it
    spec.loader.exec_module(module)
    require_choice(f"function in {file}", name, [k for k, v in vars(module).items() if callable(v)])
    return getattr(module, name)
