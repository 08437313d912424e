import pytest
import torch
from torch import nn

from sigmahat.models.sources import model_factory


@pytest.mark.parametrize(("shape", "size"), [((1, 28, 28), 93_322), ((3, 32, 32), 122_570)])
def test_lenet_is_the_papers_network(shape, size):
    model = model_factory("lenet", {"init": "normal"}, shape, 10)().double()
    x = torch.rand(3, *shape)
    pooled = (nn.ReLU(), nn.MaxPool2d(2))
    plain = nn.Sequential(model.conv1, *pooled, model.conv2, *pooled, model.conv3, nn.ReLU())
    plain.extend([nn.Flatten(), model.fc1, nn.ReLU(), model.fc2])
    torch.testing.assert_close(model(x.double()), plain(x.double()))
    assert sum(weight.numel() for weight in model.parameters()) == size
    assert model.fc1.weight.std().item() == pytest.approx(1, abs=0.02)
    assert not model.fc1.bias.any()


def test_a_users_function_gets_the_sizes_that_it_asks_for(tmp_path):
    (tmp_path / "width_of_net.py").write_text("WIDTH = 4")
    (tmp_path / "net.py").write_text(
        "import torch\nfrom width_of_net import WIDTH\n"
        "def make(outputs, bias):\n    return torch.nn.Linear(WIDTH, outputs, bias)"
    )
    model = model_factory(f"{tmp_path}/net.py:make", {"bias": False}, (4,), 3)()
    assert (model.weight.shape, model.bias) == ((3, 4), None)
    with pytest.raises(ValueError, match="Did you mean 'make'"):
        model_factory(f"{tmp_path}/net.py:mak", {}, (4,), 3)
