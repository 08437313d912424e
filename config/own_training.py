"""A Lightning project as it might be before sigmahat: it imports nothing of ours."""

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset, random_split


class Classifier(lightning.LightningModule):
    def __init__(self, hidden=32):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, hidden), nn.ReLU(), nn.Linear(hidden, 10))

    def forward(self, pixels):
        return self.net(pixels)

    def training_step(self, batch):
        pixels, labels = batch
        loss = nn.functional.cross_entropy(self(pixels), labels)
        self.log("train_loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        pixels, labels = batch
        self.log("val_accuracy", (self(pixels).argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.02, weight_decay=0.003)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)
        return [optimizer], [schedule]


class Noisy(Dataset):
    """An augmentation: other noise on the pixels at every read."""

    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        pixels, label = self.rows[row]
        return pixels + 0.05 * torch.randn_like(pixels), label


class Digits(lightning.LightningDataModule):
    def setup(self, stage):
        pixels, labels = load_digits(return_X_y=True)
        rows = TensorDataset(torch.tensor(pixels / 16).float(), torch.tensor(labels))
        self.train, self.validation, self.test = random_split(rows, [1200, 240, 357])

    def train_dataloader(self):
        return DataLoader(Noisy(self.train), batch_size=100, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.validation, batch_size=240)

    def test_dataloader(self):
        return DataLoader(self.test, batch_size=357)
