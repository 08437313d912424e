"""A folder of photos, with tiny random backbones that need no download."""

import json
import shutil
import sys
from base64 import b64encode
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
import yaml
from PIL import Image
from samples import save_stripes

import sigmahat as sh
from sigmahat.cli import main
from sigmahat.data.backbone import Backbone
from sigmahat.data.backbone_files import USUAL_BACKBONE
from sigmahat.data.splits import Splits
from sigmahat.models.sources import model_factory
from sigmahat.serving.export import export
from sigmahat.serving.exported import Exported
from sigmahat.serving.pyfunc import Served
from sigmahat.study.config.study import parse_study
from sigmahat.study.job import STUDIES, Job
from sigmahat.study.keys import fingerprint
from sigmahat.study.splits import Split
from sigmahat.study.stages import embed, prepare

FEATURES, DATA = Path("embed-a/features.npz"), Path("prepare-b/data.npz")
MEAN, STD = 0.3, 0.2


def save_backbone(folder, seed=0):
    """A classifier, so that transformers would add a random pooling layer to it."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "image_size": 72, "patch_size": 8}
    config = transformers.ViTConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)
    model = transformers.ViTForImageClassification(config).eval()
    model.save_pretrained(folder)
    transformers.ViTImageProcessorPil(size=72, image_mean=MEAN, image_std=STD).save_pretrained(
        folder
    )
    return model.vit


@pytest.fixture
def init(tmp_path, monkeypatch):
    """Without a network, and with an empty cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    save_stripes(tmp_path / "photos", 20, 72)

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["sigmahat", "init", "photos", *arguments])
        main()
        return yaml.safe_load(Path("photos.yaml").read_text())

    return run


def key(stage, config):
    return fingerprint(stage, Split(parse_study(config)), {})


def test_from_a_folder_to_a_predictor_that_stands_alone(init, monkeypatch):
    save_backbone("mine")
    config = init("--backbone", "mine") | {"compute": {"device": "cpu"}}
    study, threads = parse_study(config), torch.get_num_threads()
    monkeypatch.setenv(STUDIES, json.dumps({"s": {"study": study.model_dump(mode="json")}}))
    embed.run(Job("embed", {"study": "s"}, key("embed", config)), FEATURES)
    torch.set_num_threads(threads)
    prepare.run(Job("prepare", {"study": "s"}, key("prepare", config)), DATA, FEATURES)
    splits = Splits.load(DATA)
    assert (splits.input_shape, len(splits.thumbnails)) == ((16,), len(splits.y_test))

    described = {"source": "mlp", "options": study.model.options, "outputs": 2}
    make = model_factory(**described, input_shape=splits.input_shape)
    fitted = sh.Ensemble.wrap([make(), make()], likelihood="categorical")
    exported = Exported(fitted, splits.encoder, described)
    about = {"method": "m", "label": "M", "sample": splits.x_test}
    export(exported, Path("p"), backbone=FEATURES.with_name("backbone"), **about)
    for folder in ("mine", FEATURES.parent):
        shutil.rmtree(folder)
    assert "transformers==" in Path("p/requirements.txt").read_text()
    opened = sh.open_predictor("p")
    out = opened.predict("photos")
    inputs = np.concatenate([splits.x_train, splits.x_calibration, splits.x_test])
    labels = np.concatenate([splits.y_train, splits.y_calibration, splits.y_test])
    for label, name in enumerate(("across", "down")):
        expected = fitted.predict(inputs[labels == label]).mean[:, 0].sort().values
        found = np.sort(out.class_probability_across[out.file.str.startswith(name)])
        np.testing.assert_allclose(found, expected, atol=1e-4)
    sent = b64encode(Path("photos", out.file[3]).read_bytes()).decode()
    served = Served(opened).predict([{"image": sent}]).class_probability_across[0]
    assert served == pytest.approx(out.class_probability_across[3], abs=1e-4)


def test_features_are_the_models_own_after_its_own_preprocessing(init):
    model, files = save_backbone("mine"), sorted(Path("photos/down").iterdir())
    pixels = torch.tensor(np.stack([Image.open(file).convert("RGB") for file in files]))
    expected = model((pixels.permute(0, 3, 1, 2) / 255 - MEAN) / STD).last_hidden_state[:, 0]
    backbone = Backbone(Path("mine"), "mine")
    np.testing.assert_allclose(backbone.features(files), expected.detach(), atol=1e-5)
    np.testing.assert_array_equal(backbone.features(files, workers=3), backbone.features(files))
    Image.new("L", (300, 2)).save("line.png")
    with pytest.raises(ValueError, match=r"line\.png has 300 × 2 pixels"):
        backbone.features([Path("line.png")])


def test_only_the_photos_and_the_backbone_decide_the_features(init):
    save_backbone("mine")
    config = init("--backbone", "mine")
    first, split_anew = key("embed", config), config["data"] | {"test_share": 0.3}
    assert key("embed", config | {"seed": 1, "model": "mlp", "data": split_anew}) == first
    save_backbone("mine", seed=1)
    second = key("embed", config)
    Path("photos/down/0.png").unlink()
    assert len({first, second, key("embed", config)}) == 3


def test_init_chooses_a_backbone_and_finds_it_in_the_cache(init):
    cached = Path("cache", f"models--{USUAL_BACKBONE.replace('/', '--')}")
    save_backbone(cached / "snapshots" / ("a" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("a" * 40)
    study = parse_study(init())
    assert (study.data.backbone, study.bootstrap.replicates) == (USUAL_BACKBONE, 100)


@pytest.mark.parametrize("options", [("--backbone", "none"), ("--image-size", "24")])
def test_pixels_may_be_asked_for(init, options):
    study = parse_study(init(*options))
    assert (study.data.backbone, study.model.source) == (None, "lenet")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((), f"hf download {USUAL_BACKBONE} --local-dir backbone.*\n.*--backbone none"),
        (("--backbone", "./gone"), "neither a folder"),
        (("--backbone", "photos"), "lacks config.json"),
        (("--backbone", "a/b", "--image-size", "9"), "Remove image_size"),
    ],
)
def test_a_refusal_gives_the_remedy_and_writes_nothing(init, options, message):
    with pytest.raises(SystemExit, match=message):
        init(*options)
    assert not Path("photos.yaml").exists()


def test_without_the_extra(init, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(SystemExit, match="pip install transformers"):
        init()


def test_missing_weights_are_not_made_up(init):
    save_backbone("mine")
    config = Path("mine/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 2}))
    with pytest.raises(ValueError, match=r"mine does not work as a backbone.*lack the weights"):
        Backbone(Path("mine"), "mine")
