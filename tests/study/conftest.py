import pytest
from workbench import Workbench


@pytest.fixture(scope="session")
def _finished(tmp_path_factory):
    bench = Workbench.create(tmp_path_factory.mktemp("studies") / "it's a folder #1")
    bench.run()
    return bench


@pytest.fixture
def finished(_finished, tmp_path):
    """A small study, run to its end. Whatever a test does to it is undone."""
    with _finished.restored_afterwards(tmp_path / "backup"):
        yield _finished
