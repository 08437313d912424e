"""Find the function that builds a model: a built-in name, or `file.py:function`."""

import ast
import inspect
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from sigmahat.core.choices import require_choice, unknown
from sigmahat.data.user_modules import load_function
from sigmahat.models.copies import PATHS_REMEDY, Copy, Original, confined_to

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
    """A function of no arguments that makes a new model."""
    file, name = locate(source)
    built_in = source in BUILT_IN and getattr(import_module(f"sigmahat.models.{name}"), name)
    return with_arguments(built_in or load_function(file, name), options, input_shape, outputs)


def with_arguments(
    function: Callable[..., Any],
    options: Mapping[str, Any],
    input_shape: Sequence[int],
    outputs: int,
) -> Callable[[], Any]:
    """The function is given `input_shape` and `outputs` if it has parameters of those names."""
    accepted = inspect.signature(function).parameters
    sizes = dict(zip(_SIZES, (tuple(input_shape), outputs), strict=True))
    return partial(function, **{k: v for k, v in sizes.items() if k in accepted}, **options)


def require_watched(
    source: str,
    options: Mapping[str, Any],
    input_shape: Sequence[int],
    outputs: int,
    watched: Sequence[Path],
) -> None:
    """Refuse a model that reads a file which is not `watched`, or which a copy would not find."""
    if source in BUILT_IN:
        return
    import torch  # not for the Snakefile

    def use(function: Callable[..., Any]) -> None:
        with torch.random.fork_rng(devices=[]):
            model = with_arguments(function, options, input_shape, outputs)()
            with suppress(Exception), torch.no_grad():  # it may take other inputs than these
                model.eval()(torch.zeros(2, *input_shape))

    original = Original(*locate(source), use, watched)
    if original.data:
        with tempfile.TemporaryDirectory() as scratch:
            copy = Copy(Path(scratch), *original.copy_to(Path(scratch)))
            try:
                with confined_to(Path(scratch)), copy.in_force():
                    use(copy.function())
            except Exception as error:
                raise ValueError(
                    f"A copy of the model {source} would not work elsewhere. {error}. "
                    f"{PATHS_REMEDY}"
                ) from error
