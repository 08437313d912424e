"""Find the function that builds a model: a built-in name, or `file.py:function`."""

import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from sigmahat.core.choices import require_choice, unknown

BUILT_IN = ("mlp", "lenet")


def locate(source: str) -> tuple[Path, str]:
    """The file and the name of the function in it."""
    if source in BUILT_IN:
        return Path(__file__).with_name(f"{source}.py"), source
    file, _, function = source.rpartition(":")
    if not file.endswith(".py"):
        raise ValueError(unknown("model", source, (*BUILT_IN, "FILE.py:FUNCTION")))
    if not Path(file).is_file():
        raise ValueError(f"The model file {file} does not exist in {Path.cwd()}.")
    return Path(file), function


def model_factory(
    source: str, options: Mapping[str, Any], input_shape: Sequence[int], outputs: int
) -> Callable[[], Any]:
    """A function of no arguments that makes a new model.

    The source is given `input_shape` and `outputs` if it has parameters of those names.
    """
    file, name = locate(source)
    spec = importlib.util.spec_from_file_location(f"sigmahat_model_{file.stem}", file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if source not in BUILT_IN:
        sys.path.append(str(file.resolve().parent))  # so that it can import the files beside it
    spec.loader.exec_module(module)
    require_choice(f"function in {file}", name, [k for k, v in vars(module).items() if callable(v)])
    function = getattr(module, name)
    accepted = inspect.signature(function).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values()):
        for option in options:
            require_choice("model option", option, accepted)
    sizes = {"input_shape": tuple(input_shape), "outputs": outputs}
    return partial(function, **{k: v for k, v in sizes.items() if k in accepted}, **options)
