"""Pretrained and large networks, and their data. Nothing here comes from sigmahat's methods.

They need `timm`, `transformers` and `peft`. The texts are those of Debian's `fortunes` package,
under `FORTUNES` if they are not where it installs them.
"""

import os
from pathlib import Path

import torch
from tasks import images
from torch import nn
from torch.nn import functional

FORTUNES = Path(os.environ.get("FORTUNES", "/usr/share/games/fortunes"))
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_PHOTOS, _TEXTS_PER_TOPIC, _TOKENS = 2000, 400, 20


def photos(name, side):
    x, y = (part[:_PHOTOS] for part in images(name))
    x = functional.interpolate(x, side, mode="bilinear").expand(-1, 3, -1, -1)
    return ((x - 0.45) / 0.225).contiguous(memory_format=torch.channels_last), y


def resnet(depth=18, classes=10):
    import timm

    model = timm.create_model(f"resnet{depth}.a1_in1k", pretrained=True, num_classes=classes)
    return model.to(memory_format=torch.channels_last)


def convnet(channels, side, outputs):
    """The CIFAR LeNet's layers, with this many channels in the first."""
    wide, side = 2 * channels, ((side - 2) // 2 - 2) // 2 - 2
    return nn.Sequential(
        *(nn.Conv2d(3, channels, 3), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(channels, wide, 3), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(wide, wide, 3), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(wide * side**2, 64), nn.ReLU(), nn.Linear(64, outputs)),
    ).to(memory_format=torch.channels_last)


def sayings(*topics, encoder=ENCODER, tokens=_TOKENS):
    """The first tokens of each, as [n, 1, tokens] so that `split` takes them for no table."""
    from transformers import AutoTokenizer

    files = ((FORTUNES / topic).read_text(errors="ignore") for topic in topics)
    texts = [file.split("\n%\n")[:_TEXTS_PER_TOPIC] for file in files]
    labels = torch.tensor([label for label, some in enumerate(texts) for _ in some])
    settings = {"padding": "max_length", "truncation": True, "max_length": tokens}
    coded = AutoTokenizer.from_pretrained(encoder)([t for some in texts for t in some], **settings)
    return torch.tensor(coded["input_ids"])[:, None], labels


class LoraClassifier(nn.Module):
    """Adapters of rank 8 on the queries and values, and a new head on the mean token."""

    def __init__(self, classes, layers):
        super().__init__()
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModel

        encoder = AutoModel.from_pretrained(ENCODER, add_pooling_layer=False)
        encoder.encoder.layer = encoder.encoder.layer[:layers]
        adapters = LoraConfig(r=8, lora_alpha=16, target_modules=["query", "value"])
        self.encoder, self.head = get_peft_model(encoder, adapters), nn.Linear(384, classes)

    def forward(self, tokens):
        tokens = tokens[:, 0]
        mask = tokens > 0
        states = self.encoder(input_ids=tokens, attention_mask=mask).last_hidden_state
        return self.head((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))
