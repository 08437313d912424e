import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from samples import save_stripes

from sigmahat.data import checksums, memos
from sigmahat.data.images import read_pixels
from sigmahat.data.partition import partition
from sigmahat.data.readers import read_splits
from sigmahat.data.settings import Settings
from sigmahat.study.config.data import Data
from sigmahat.study.config.study import parse_study
from sigmahat.study.keys import data_digest
from sigmahat.study.splits import Split


@given(st.lists(st.integers(1, 60), min_size=2, max_size=6), st.integers(-5, 5))
def test_a_split_uses_each_row_once_and_keeps_the_classes_shares(sizes, seed):
    classes = np.repeat(np.arange(len(sizes) + 1), [40, *sizes])
    rows = partition(len(classes), Settings(), seed, classes=classes)
    assert sorted(np.concatenate(list(rows.values()))) == list(range(len(classes)))
    assert set(classes[rows["train"]]) == set(classes)
    tested = np.bincount(classes[rows["test"]], minlength=len(sizes) + 1)
    assert np.abs(tested - 0.2 * np.bincount(classes)).max() < 2.5


@given(st.integers(0, 100), st.integers(5, 50))
def test_groups_stay_whole_and_the_latest_times_are_tested(seed, count):
    keys = np.random.default_rng(seed).integers(count, size=200)
    grouped = [set(keys[rows]) for rows in partition(200, Settings(), seed, groups=keys).values()]
    assert sum(map(len, grouped)) == len(set(keys))
    train, calibration, test = (keys[r] for r in partition(200, Settings(), 0, times=keys).values())
    assert train.max() < calibration.min() <= calibration.max() < test.min()


def test_a_folder_of_images(tmp_path):
    save_stripes(tmp_path, 10)
    Image.new("RGB", (90, 50), "red").save(tmp_path / "down" / "large.JPG")
    (tmp_path / "down" / "notes.txt").touch()
    (tmp_path / ".DS_Store").touch()
    splits = read_splits(str(tmp_path))
    assert (splits.input_shape, splits.encoder.class_names) == ((3, 20, 20), ["across", "down"])
    assert len(splits.y_train) + len(splits.y_calibration) + len(splits.y_test) == 21
    assert "notes.txt" in splits.notes[0]
    (tmp_path / "down" / "cut.png").write_bytes((tmp_path / "down" / "0.png").read_bytes()[:99])
    with pytest.raises(ValueError, match=r"Cannot read the image .*cut.png"):
        read_splits(str(tmp_path))


def test_pixels_are_what_a_viewer_shows(tmp_path):
    pixels, turned = np.array([[10, 20, 30], [40, 50, 255]], np.uint8), Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(pixels.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    Image.fromarray(np.rot90(pixels)).save(tmp_path / "turned.png", exif=turned)
    hidden = np.dstack([pixels * (pixels < 255), 255 * (pixels < 255)]).astype(np.uint8)
    Image.fromarray(hidden).save(tmp_path / "clear.png")
    assert (read_pixels(sorted(tmp_path.iterdir()), (1, 2, 3)) == pixels).all()


def save_in_two_classes(folder, pixels, **options):
    for number in range(12):
        (folder / "ab"[number % 2]).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(folder / "ab"[number % 2] / f"{number}.png", **options)


@pytest.mark.parametrize("bits", [12, 16])
def test_deep_images_use_the_whole_range(tmp_path, bits):
    pixels = np.arange(0, 240, 10, np.uint16).reshape(4, 6)
    save_in_two_classes(tmp_path, pixels << (bits - 8))
    splits = read_splits(str(tmp_path))
    assert (splits.x_train == pixels).all()
    assert splits.encoder.deep_bits == bits
    with pytest.raises(ValueError, match="more than the 10 bits"):
        read_pixels([tmp_path / "a" / "0.png"], (1, 4, 6), 10)


def test_an_images_size_is_that_of_the_upright_picture(tmp_path):
    pixels, turned = np.arange(24, dtype=np.uint8).reshape(4, 6), Image.Exif()
    turned[0x0112] = 6
    save_in_two_classes(tmp_path, np.rot90(pixels), exif=turned)
    np.testing.assert_array_equal(read_splits(str(tmp_path)).x_train[0, 0], pixels)


def test_a_huge_image_is_refused_unless_it_decodes_small(tmp_path, monkeypatch):
    monkeypatch.setattr("sigmahat.data.images.MOST_PIXELS", 10_000)
    for name in ("big.png", "big.jpg"):
        Image.new("L", (400, 400)).save(tmp_path / name)
    read_pixels([tmp_path / "big.jpg"], (1, 8, 8))
    with pytest.raises(ValueError, match=r"big.png .*160,000 pixels, and the limit is 10,000"):
        read_pixels([tmp_path / "big.png"], (1, 8, 8))


def test_an_npz_of_x_and_y_is_split_and_standardised(tmp_path):
    x = np.random.default_rng(0).normal(50, 9, (200, 3))
    np.savez(tmp_path / "d.npz", X=x, y=x.sum(1))
    splits = read_splits(str(tmp_path / "d.npz"), "gaussian")
    assert [len(y) for y in (splits.y_train, splits.y_calibration, splits.y_test)] == [130, 30, 40]
    for values in splits.scaled("train"):
        np.testing.assert_allclose(values.std(0), 1, rtol=1e-5)


LOADERS = """
import torch
from torch.utils.data import Subset, TensorDataset

def tensors():
    x = torch.randint(9, (100, 4))
    return x, x[:, 0] % 2

def datasets():
    whole = TensorDataset(*tensors())
    return Subset(whole, range(70)), Subset(whole, range(70, 100))

def nothing():
    pass
"""


def test_a_function_gives_tensors_or_datasets(tmp_path):
    (tmp_path / "load.py").write_text(LOADERS)
    for function, tested in (("tensors", 20), ("datasets", 30)):
        first, again = (read_splits(f"{tmp_path}/load.py:{function}") for _ in range(2))
        x, y = first.scaled("test")
        assert (x.dtype, len(x)) == (np.int64, tested)
        assert (x[:, 0] % 2 == y).all()
        assert (again.x_test == x).all()
    with pytest.raises(ValueError, match="must return"):
        read_splits(f"{tmp_path}/load.py:nothing")


def test_the_fingerprint_follows_contents_and_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(checksums, "_QUICK_FILES", 0)
    save_stripes(tmp_path / "a", 2)

    def fingerprint(folder, **settings):
        data = {"source": str(tmp_path / folder), **settings}
        found = data_digest(Split(parse_study({"name": "some", "data": data})))
        memos.save_memos()
        return found

    before = fingerprint("a")
    (tmp_path / "a").rename(tmp_path / "b")
    assert fingerprint("b") == fingerprint("b") == before
    assert fingerprint("b", image_size=18) != before
    file = tmp_path / "b" / "down" / "0.png"
    file.write_bytes(file.read_bytes()[::-1])
    assert fingerprint("b") != before


def test_a_setting_that_would_do_nothing_is_refused():
    with pytest.raises(ValueError, match=r"data\.test_share does not apply to mnist"):
        Data(source="mnist", test_share=0.5).check()
