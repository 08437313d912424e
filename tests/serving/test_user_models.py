"""A user's model, wherever its files are: it loads, is listed, and is exported whole."""

import errno
import json
import os
import py_compile
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import sigmahat as sh
from sigmahat.data.encoder import Encoder
from sigmahat.data.functions import call_function
from sigmahat.data.user_code import user_files
from sigmahat.models.sources import model_factory, require_watched
from sigmahat.models.weights import load_weights
from sigmahat.serving import folder as layout
from sigmahat.serving.export import export
from sigmahat.serving.exported import Exported, open_predictor

X = np.random.default_rng(0).normal(size=(12, 2)).astype(np.float32)
BEND = "from torch.nn import Tanh as Bend"
SECRET = "PASSWORD = 'hunter2'"


def net(top="", build="pass", forward="pass", more=""):
    return f"""
import json
from pathlib import Path
import torch
from torch import nn
Bend, WIDTH = nn.Identity, 3
{top}
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.width, self.bend = WIDTH, Bend()
        {build}
        self.first, self.last = nn.Linear(2, self.width), nn.Linear(self.width, 1)
    def forward(self, x):
        {forward}
        return self.last(self.bend(self.first(x)))
    {more}
def make():
    return Net()
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes files into the working folder. `../path` is on PYTHONPATH."""
    home, modules = tmp_path / "user" / "home", dict(sys.modules)
    home.mkdir(parents=True)
    monkeypatch.chdir(home)
    monkeypatch.syspath_prepend(home.parent / "path")
    monkeypatch.setattr(sys, "meta_path", sys.meta_path[:])
    monkeypatch.setattr(sys, "dont_write_bytecode", False)

    def write(files):
        for name, text in files.items():
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (home / name).write_text(text)
        return f"{next(iter(files))}:make"

    yield write
    for name in set(sys.modules) - set(modules):
        if str(tmp_path) in str(getattr(sys.modules[name], "__spec__", "")):
            del sys.modules[name]


def fitted(source, method="delta"):
    make, common = model_factory(source, {}, (2,), 1), {"likelihood": "gaussian", "l2": 0.1}
    if method == "delta":
        predictor = sh.Delta.fit(make(), (X, X[:, :1]), rank=3, estimator="ggn", **common)
    else:
        predictor = sh.Ensemble.fit(make, (X, X[:, :1]), members=2, steps=2, **common)
    return Exported(
        predictor, Encoder((2,), ["y"]), {"source": source, "options": {}, "outputs": 1}
    )


def exporting(exported, folder, watched=()):
    watched = list(map(Path, watched))
    return export(exported, folder, method="m", label="M", sample=X[:3], watched=watched)


def travels(exported, tmp_path, watched=()):
    """Export, delete the originals, and predict from another folder. Returns what was copied."""
    expected, copied = exported.predict(X), exporting(exported, tmp_path / "p", watched)
    assert not list(tmp_path.glob("user/**/__pycache__"))
    os.chdir(tmp_path)
    shutil.rmtree("user")
    moved = Path("p").rename("moved")
    np.testing.assert_allclose(open_predictor(moved).predict(X), expected, rtol=1e-5)
    assert Path.cwd() == tmp_path
    inside = [f for f in moved.glob("model/**/*") if f.is_file()]
    assert sorted(str(f.relative_to(moved / "model")) for f in inside) == copied
    assert json.loads((moved / layout.MANIFEST).read_text())["user_code"]["files"] == copied
    return copied


LAYOUTS = {
    "sibling": {"nets/model.py": net("from blocks import Bend"), "nets/blocks.py": BEND},
    "package": {
        "src/nets/model.py": net("from nets.blocks import Bend"),
        "src/nets/__init__.py": "from nets.model import make",
        "src/nets/blocks.py": BEND,
    },
    "no __init__": {"a/nets/model.py": net("from nets.blocks import *"), "a/nets/blocks.py": BEND},
    "relative": {
        "my-nets/deep/model.py": net("from . import blocks; Bend = blocks.Bend"),
        "my-nets/deep/blocks.py": "from ..common import Bend",
        "my-nets/common.py": BEND,
    },
    "names that are taken": {
        "code/random.py": net("from .blocks import Bend"),
        "code/__init__.py": "",
        "code/blocks.py": BEND,
    },
    "like a library": {"scipy.py": net("import scipy.special\nfrom b import *"), "b.py": BEND},
    "working folder": {"nets/model.py": net("from lib.blocks import Bend"), "lib/blocks.py": BEND},
    "PYTHONPATH": {"model.py": net("from blocks import Bend"), "../path/blocks.py": BEND},
    "lazily": {
        "nets/model.py": net(
            build="from . import blocks; self.bend = blocks.Bend()",
            forward="from factor import TWO; x = x * TWO",
        ),
        "nets/blocks.py": BEND,
        "nets/factor.py": "TWO = 2",
    },
}


@pytest.mark.parametrize("files", LAYOUTS.values(), ids=LAYOUTS)
def test_a_model_is_listed_and_exported_whole(project, tmp_path, files):
    source = project(files | {"unused.py": SECRET})
    listed = user_files(Path(source.partition(":")[0]))
    assert sorted(listed) == sorted(Path(name).resolve() for name in files)
    require_watched(source, {}, (2,), 1, [])
    exported = fitted(source)
    assert isinstance(exported.predictor.model.bend, torch.nn.Tanh)
    assert len(travels(exported, tmp_path)) == len(files)


def test_a_data_function_may_be_in_a_package(project):
    load = (
        "from .sizes import N\nimport numpy\ndef make(): return numpy.ones((N, 2)), numpy.ones(N)"
    )
    assert (
        len(call_function(project({"sets/load.py": load, "sets/sizes.py": "N = 7"}), 0).arrays["x"])
        == 7
    )


def test_what_the_model_never_imports_stays_behind(project, tmp_path):
    top = """
import typing
if typing.TYPE_CHECKING:
    import hints
else:
    from blocks import Bend
def upload():
    import tokens
if __name__ == "__main__":
    import credentials
"""
    unused = dict.fromkeys(["hints.py", "tokens.py", "credentials.py"], SECRET)
    source = project({"model.py": net(top), "blocks.py": BEND} | unused)
    assert {f.name for f in user_files(Path("model.py"))} == {"model.py", "blocks.py", "tokens.py"}
    assert travels(fitted(source), tmp_path, watched=["."]) == ["blocks.py", "model.py"]


def test_stale_bytecode_is_never_run(project):
    source = project({"model.py": net("from size import *; WIDTH += 1"), "size.py": "WIDTH = 1"})
    model_factory(source, {}, (2,), 1)
    for file in Path("model.py"), Path("size.py"):
        py_compile.compile(file, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
        before = file.stat()
        file.write_text(file.read_text().replace("= 1", "= 2"))
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert model_factory(source, {}, (2,), 1)().width == 4


def test_predictors_keep_their_like_named_modules_apart(project, tmp_path):
    model, expected = net(forward="from factor import K; x = x * K"), []
    for k in "23":
        exported = fitted(project({f"{k}/model.py": model, f"{k}/factor.py": f"K = {k}"}))
        expected.append(exported.predict(X))
        exporting(exported, tmp_path / k)
    for opened, table in zip([open_predictor(tmp_path / k) for k in "23"], expected, strict=True):
        np.testing.assert_allclose(opened.predict(X), table, rtol=1e-5)
    assert sys.modules["factor"].__file__ == str(Path("3/factor.py").resolve())


READERS = {
    "on import": ("conf/arch.json", net("WIDTH = json.loads(Path('conf/arch.json').read_text())")),
    "beside it": (
        "nets/.arch.json",
        net(build="self.width = int(Path(__file__).with_name('.arch.json').read_text())"),
    ),
    "in forward": ("conf/k.txt", net(forward="x = x * int(Path('conf/k.txt').read_text())")),
    "natively": (
        "conf/w.safetensors",
        net("from safetensors.torch import load_file as f; WIDTH += len(f('conf/w.safetensors'))"),
    ),
    "by a computed name": ("nets/k5.py", net("import importlib; importlib.import_module(f'k{5}')")),
}


@pytest.mark.parametrize(("file", "model"), READERS.values(), ids=READERS)
def test_a_file_that_the_model_reads_must_be_watched(project, tmp_path, file, model):
    source = project({"nets/model.py": model, file: "5", "conf/unread.csv": SECRET})
    if file.endswith("safetensors"):
        save_file({"w": torch.zeros(5)}, file)
    with pytest.raises(ValueError, match=f"Add {file} to model.watch"):
        require_watched(source, {}, (2,), 1, [Path("conf/unread.csv")])
    watched = [Path("conf"), Path(file)] if "conf" not in file else [Path("conf")]
    require_watched(source, {}, (2,), 1, watched)
    copied = travels(fitted(source, "ensemble"), tmp_path, watched)
    assert sorted(Path(name).name for name in copied) == sorted([Path(file).name, "model.py"])


def test_logs_caches_and_source_shown_in_warnings_need_no_watching(project, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "user" / "hub"))
    top = f"""
import traceback
traceback.format_stack()
Path('log.txt').write_text('built'), Path('log.txt').read_text()
Path({str(tmp_path / "user/hub/weights")!r}).read_text(), Path(torch.__file__).read_text()
"""
    require_watched(project({"model.py": net(top), "../hub/weights": ""}), {}, (2,), 1, [])


def test_an_absolute_path_is_refused_before_training_and_at_export(project, tmp_path):
    arch = Path("arch.json").resolve()
    source = project({"model.py": net(f"WIDTH = int(open({str(arch)!r}).read())"), arch: "5"})
    with pytest.raises(ValueError, match=r"still reads the original.*relative to the working"):
        require_watched(source, {}, (2,), 1, [arch])
    with pytest.raises(ValueError, match=r"would not open elsewhere.*arch\.json"):
        exporting(fitted(source), tmp_path / "p", [arch])
    assert [path.name for path in tmp_path.iterdir()] == ["user"]


def raising(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize("mishap", ["edit", "full disk", "Ctrl-C between renames"])
def test_a_failed_export_leaves_the_old_folder_whole(project, tmp_path, monkeypatch, mishap):
    source = project({"model.py": net("from blocks import Bend"), "blocks.py": BEND})
    folder, rename = tmp_path / "predictors" / "p", Path.rename
    exporting(fitted(source), folder)
    before, newer = open_predictor(folder).predict(X), fitted(source)

    def rename_then_interrupt(path, target):
        rename(path, target)
        if path == folder:
            raise KeyboardInterrupt

    if mishap == "edit":
        project({"blocks.py": BEND.replace("Tanh", "ReLU")})
        expected = pytest.raises(ValueError, match="other values than the trained model")
    elif mishap == "full disk":
        monkeypatch.setattr(Path, "write_bytes", raising(OSError(errno.ENOSPC, "No space")))
        expected = pytest.raises(OSError, match="disk is full")
    else:
        monkeypatch.setattr(layout, "_exchanged", lambda *_: False)
        monkeypatch.setattr(Path, "rename", rename_then_interrupt)
        expected = pytest.raises(KeyboardInterrupt)
    with expected:
        exporting(newer, folder)
    assert list(folder.parent.iterdir()) == [folder]
    assert open_predictor(folder).predict(X).equals(before)


def test_extra_state_and_tied_weights_are_exported(project, tmp_path):
    model = net(
        build="self.k = torch.rand(()).item(); self.a, self.b = nn.Linear(2, 2), nn.Linear(2, 2)"
        "; self.b.weight = self.a.weight",
        forward="x = self.b(self.a(x)) * self.k",
        more="def get_extra_state(self): return {'k': (self.k, None)}\n"
        "    def set_extra_state(self, state): self.k = state['k'][0]",
    )
    exported = fitted(source := project({"model.py": model}))
    torch.save(exported.predictor.model.state_dict(), "trained.pt")
    loaded = load_weights(model_factory(source, {}, (2,), 1)(), "trained.pt")
    assert loaded.k == exported.predictor.model.k
    travels(exported, tmp_path)


def test_mlflow_is_told_what_the_model_imports(project, tmp_path):
    source = project({"model.py": net("import scipy, blocks"), "blocks.py": ""})
    exporting(fitted(source), tmp_path / "p")
    required = (tmp_path / "p" / layout.REQUIREMENTS).read_text()
    assert "scipy==" in required
    assert "blocks" not in required
