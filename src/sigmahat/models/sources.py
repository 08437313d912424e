"""Find the function that builds a model: a built-in name, or `file.py:function`."""

import ast
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from sigmahat.core.choices import require_choice, unknown
from sigmahat.data.user_code import load_function

BUILT_IN = ("mlp", "lenet")
LENET_SIDE = 18  # the smallest image of which its convolutions and poolings leave a pixel
INITIALISATIONS = ("torch", "he", "normal")
_SIZES = ("input_shape", "outputs")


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


def check_source(source: str, options: Mapping[str, Any]) -> None:
    """Catch what can be seen without running the file, which would import torch."""
    file, name = locate(source)
    if source in BUILT_IN and "init" in options:
        require_choice("init", options["init"], INITIALISATIONS)
    try:
        tree = ast.parse(file.read_bytes(), file)
    except SyntaxError as error:
        raise ValueError(f"The model file is not valid Python: {error}") from error
    for node in tree.body:
        if isinstance(node, ast.FunctionDef) and node.name == name and not node.args.kwarg:
            names = [argument.arg for argument in (*node.args.args, *node.args.kwonlyargs)]
            for option in options:
                require_choice("model option", option, [n for n in names if n not in _SIZES])


def model_factory(
    source: str, options: Mapping[str, Any], input_shape: Sequence[int], outputs: int
) -> Callable[[], Any]:
    """A function of no arguments that makes a new model.

    The source is given `input_shape` and `outputs` if it has parameters of those names.
    """
    file, name = locate(source)
    built_in = source in BUILT_IN and getattr(import_module(f"sigmahat.models.{name}"), name)
    function = built_in or load_function(file, name)
    accepted = inspect.signature(function).parameters
    sizes = dict(zip(_SIZES, (tuple(input_shape), outputs), strict=True))
    return partial(function, **{k: v for k, v in sizes.items() if k in accepted}, **options)
