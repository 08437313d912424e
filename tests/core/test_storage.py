import numpy as np
import pytest

from sigmahat.core import storage


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "result.txt"
    storage.write_text(path, "old")

    def write_half():
        with storage.atomic(path) as scratch:
            scratch.write_text("ne")
            raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        write_half()
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    "damage",
    [lambda raw: raw[:-50], lambda raw: b"", lambda raw: raw[:4000] + b"\xff" + raw[4001:]],
    ids=["truncated", "empty", "one byte"],
)
def test_a_damaged_file_is_never_read_as_whole(tmp_path, damage):
    path = tmp_path / "result.npz"
    storage.write(path, {}, {"values": np.zeros(1000)})
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match="damaged"):
        storage.read(path)


def test_pickles_and_newer_formats_are_refused(tmp_path):
    path = tmp_path / "result.npz"
    storage.write(path, {}, {"values": np.array([{}], dtype=object)})
    with pytest.raises(ValueError, match="not written by sigmahat"):
        storage.read(path)
    storage.write(path, {"format": storage.FORMAT_VERSION + 1}, {})
    with pytest.raises(ValueError, match="Upgrade sigmahat"):
        storage.read(path)


def test_only_scratch_is_removed_and_links_are_not_followed(tmp_path):
    (kept := tmp_path / ".notes").mkdir()
    (kept / "mine.txt").touch()
    storage.scratch_for(kept / "a.npz").touch()
    storage.scratch_for(tmp_path / "folder").mkdir()
    storage.scratch_for(tmp_path / "link").symlink_to(kept)
    storage.remove_scratch(tmp_path)
    assert sorted(path.name for path in tmp_path.rglob("*")) == [".notes", "mine.txt"]
