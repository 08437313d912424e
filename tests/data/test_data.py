import gzip
import hashlib
import io
import tarfile
import threading
import zipfile
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from workbench import free_port

from sigmahat.data import catalogue
from sigmahat.data.catalogue import PUBLISHED, Published
from sigmahat.data.checksums import checksums
from sigmahat.data.readers import read_splits


def md5(content):
    return hashlib.md5(content).hexdigest()


def idx(array):
    header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    return gzip.compress(header + array.astype(np.uint8).tobytes(), mtime=0)


IMAGES, LABELS = np.arange(24).reshape(2, 3, 4), np.array([1, 0])
FILES = dict(zip(PUBLISHED["mnist"].files, map(idx, (IMAGES, LABELS) * 2), strict=True))


@pytest.fixture
def publisher(tmp_path, monkeypatch):
    """A folder served on 127.0.0.1, in the place of MNIST's publisher."""
    folder = tmp_path / "site"
    folder.mkdir()
    for name, content in FILES.items():
        (folder / name).write_bytes(content)
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        address = f"http://127.0.0.1:{server.server_port}/"
        sums = {name: md5(content) for name, content in FILES.items()}
        monkeypatch.setitem(PUBLISHED, "mnist", Published("mnist", address, sums))
        monkeypatch.setenv("SIGMAHAT_DATA", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield folder
        server.shutdown()


def test_downloads_once_and_the_datas_key_stays(publisher):
    before = checksums("mnist")
    x, y = read_splits("mnist").scaled("train")
    np.testing.assert_allclose(x, IMAGES[:, None] / 255, rtol=1e-6)
    assert y.tolist() == [1, 0]
    assert checksums("mnist") == before
    for file in publisher.iterdir():
        file.unlink()
    assert read_splits("mnist").classes == 2


def test_a_download_with_the_wrong_checksum_is_not_kept(publisher):
    (publisher / next(iter(FILES))).write_bytes(idx(IMAGES + 1))
    with pytest.raises(OSError, match="MD5"):
        read_splits("mnist")
    assert not list((catalogue.data_folder() / "mnist").iterdir())


def test_offline_the_error_says_which_file_goes_where(publisher, monkeypatch):
    address = f"http://127.0.0.1:{free_port()}/"
    monkeypatch.setitem(PUBLISHED, "mnist", Published("mnist", address, PUBLISHED["mnist"].files))
    with pytest.raises(OSError, match="SIGMAHAT_DATA") as caught:
        read_splits("mnist")
    for name in FILES:
        assert f"{address}{name}\n    as {catalogue.data_folder() / 'mnist' / name}" in str(
            caught.value
        )


@pytest.mark.parametrize("content", [idx(IMAGES)[:-9], idx(LABELS), b"<html>", idx(IMAGES[:1])])
def test_a_damaged_file_is_named(publisher, content):
    read_splits("mnist")
    PUBLISHED["mnist"].paths()[0].write_bytes(content)
    with pytest.raises(ValueError, match=r"train-.*ubyte.gz is damaged"):
        read_splits("mnist")


def test_cifar_is_unpacked_from_its_archive(publisher, monkeypatch):
    records = np.zeros((10_000, 3073), np.uint8)
    records[:, 0] = np.arange(10_000) % 10
    records[1, 0], records[1, 1 + 1024 + 2 * 32 + 3] = 7, 255
    names, archive = ["data_batch_1.bin", "test_batch.bin"], publisher / "cifar.tar.gz"
    with tarfile.open(archive, "w:gz", compresslevel=1) as packed:
        for name in names:
            entry = tarfile.TarInfo(f"cifar-10-batches-bin/{name}")
            entry.size = records.size
            packed.addfile(entry, io.BytesIO(records.tobytes()))
    files, download = dict.fromkeys(names, ""), (archive.name, md5(archive.read_bytes()))
    monkeypatch.setitem(
        PUBLISHED, "cifar10", Published("c", PUBLISHED["mnist"].address, files, download)
    )
    x, y = read_splits("cifar10").scaled("test")
    assert (np.argwhere(x).tolist(), x.max(), y[1]) == ([[1, 1, 2, 3]], 1, 7)


def test_digits():
    splits = read_splits("digits")
    assert (splits.x_train.shape, len(splits.y_test), splits.classes) == ((1300, 64), 497, 10)
    assert splits.scaled("train")[0].max() == 1


GOOD = {
    "x_train": np.ones((3, 2)),
    "y_train": [0, 1, 1],
    "x_test": np.ones((1, 2)),
    "y_test": [[1.0]],
}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y_test": None}, "must hold the numeric arrays"),
        ({"y_train": ["a", "b", "b"]}, "y_train .* must be a numeric array"),
        ({"y_train": [0, 0.5, 1]}, "class number"),
        ({"y_train": [0, 1]}, "each of the 3 rows"),
        ({"y_train": [0, 1, 90210]}, "Number the classes"),
        ({"y_train": [0, 0, 0]}, "only one class"),
        ({"x_train": [[1, 1], [1, np.nan], [1, 1]]}, "Row 1 of x_train"),
        ({"x_test": np.ones((1, 3))}, "same shape"),
    ],
)
def test_a_bad_npz_is_named(tmp_path, change, message):
    np.savez(tmp_path / "good.npz", **GOOD)
    assert read_splits(str(tmp_path / "good.npz")).scaled("test")[1].tolist() == [1]
    np.savez(tmp_path / "bad.npz", **{k: v for k, v in (GOOD | change).items() if v is not None})
    with pytest.raises(ValueError, match=message):
        read_splits(str(tmp_path / "bad.npz"))


def test_a_uci_file_is_unpacked_from_its_zip_and_its_rows_are_counted(publisher, monkeypatch):
    with zipfile.ZipFile(publisher / "UCI CBM Dataset.zip", "w") as zipped:
        zipped.writestr("UCI CBM Dataset/data.txt", (" 1.5" * 18 + "\n") * 3)
    address = PUBLISHED["mnist"].address
    monkeypatch.setitem(PUBLISHED, "naval", replace(PUBLISHED["naval"], address=address))
    with pytest.raises(ValueError, match=r"naval_data.txt is damaged \(3 rows, not 11934\)"):
        read_splits("naval", "gaussian")
