import pytest
from stand_in import a_gpu, standing_in


@pytest.fixture
def stand_in():
    with standing_in() as runtime:
        yield runtime


@pytest.fixture
def gpu():
    with a_gpu() as device:
        yield device
