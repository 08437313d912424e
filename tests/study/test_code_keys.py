import pytest

from sigmahat.study import code_keys
from sigmahat.study.code_keys import code_key, users_code_key

CODE = '''
import warnings
from sigmahat import helper

REMEDY = "Use more rows."
MARKERS = {"not available"}

def mean(rows, name):
    """The mean."""
    if not rows:
        raise ValueError(f"{name} is empty. {REMEDY}")
    warnings.warn("Few")
    registry.info("relu")
    require(rows, f"The rows of {name}")
    if name == "grand total" or name in "left right".split():
        return parse(rows, "%d %b %Y", r"(grand )?totals?", "float32")
    return sum(rows) / len(rows)
'''


@pytest.fixture
def key(tmp_path, monkeypatch):
    monkeypatch.setattr(code_keys, "PACKAGE", tmp_path / "ours")

    def key(code, folder="ours", helper="A = 1", **options):
        for name, text in (("ours/helper.py", helper), (f"{folder}/mean.py", code)):
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        code_keys._read.cache_clear()
        file = tmp_path / folder / "mean.py"
        return code_key([file], **options) if folder == "ours" else users_code_key(file)

    return key


@pytest.mark.parametrize(
    ("old", "new", "matters_in_ours", "matters_in_a_users"),
    [
        ("The mean.", "An average.", False, False),
        ("{name} is empty.", "No {rows} in {name}.", False, False),
        ("Few", "Too few", False, False),
        ("Use more rows.", "Add some.", False, True),
        ("The rows of {name}", "All rows", False, True),
        ("relu", "tanh", True, True),
        ("ValueError", "KeyError", True, True),
        ("not available", "not known", True, True),
        ("grand total", "final total", True, True),
        ("left right", "left middle", True, True),
        ("%d %b", "%b %d", True, True),
        ("(grand )", "(final )", True, True),
        ("float32", "float64", True, True),
        ("len(rows)", "max(rows)", True, True),
    ],
)
def test_a_key_covers_code_and_no_wording(key, old, new, matters_in_ours, matters_in_a_users):
    changed = CODE.replace(old, new)
    assert changed != CODE
    assert (key(changed) != key(CODE)) == matters_in_ours
    assert (key(changed, "theirs") != key(CODE, "theirs")) == matters_in_a_users


def test_wording_counts_where_it_is_the_result(key):
    assert key(CODE.replace("Use more", "Add"), wording=True) != key(CODE, wording=True)


def test_a_key_covers_imports_unless_they_are_left_out(key):
    assert key(CODE, helper="A = 2") != key(CODE)
    assert key(CODE, helper="A = 2", without=["helper.py"]) == key(CODE, without=["helper.py"])


def test_a_models_key_covers_the_files_that_it_imports_wherever_they_are(tmp_path):
    keys = []
    for folder, width in enumerate((1, 1, 2)):
        (tmp_path / f"{folder}/parts").mkdir(parents=True)
        (tmp_path / f"{folder}/net.py").write_text("from parts import body")
        (tmp_path / f"{folder}/parts/body.py").write_text("from .sizes import WIDTH")
        (tmp_path / f"{folder}/parts/sizes.py").write_text(f"WIDTH = {width}")
        keys.append(users_code_key(tmp_path / f"{folder}/net.py"))
    assert keys[0] == keys[1] != keys[2]
