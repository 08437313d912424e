"""A real pretrained text encoder, with Hugging Face's own batches, outputs and Trainer."""

from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader

import sigmahat as sh

transformers = pytest.importorskip("transformers")
NAME = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = [["awful", "dull", "poor", "boring"], ["great", "lovely", "superb", "fine"]]
FORMS = ["{}", "it was {}", "a {} film from start to end"]


@pytest.fixture(scope="module")
def tokenizer():
    try:
        return transformers.AutoTokenizer.from_pretrained(NAME)
    except OSError:
        pytest.skip("the Hugging Face hub can't be reached")


def with_head(kind):
    """One layer is enough, and only its last weights and the head are trained."""
    model = kind.from_pretrained(NAME, num_labels=2, num_hidden_layers=1)
    for name, weight in model.named_parameters():
        weight.requires_grad_("classifier" in name or "0.output.LayerNorm" in name)
    return model


def reviews(tokenizer):
    pairs = [(form.format(w), y) for form in FORMS for y, some in enumerate(WORDS) for w in some]
    return [{**tokenizer(text), "labels": label} for text, label in pairs]


def test_the_trainer_is_bootstrapped(tokenizer, tmp_path):
    pytest.importorskip("accelerate")
    rows, collate = reviews(tokenizer), transformers.DataCollatorWithPadding(tokenizer)

    def train(model, dataset):
        quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
        arguments = transformers.TrainingArguments(
            tmp_path, learning_rate=0.05, num_train_epochs=1, seed=torch.initial_seed(), **quiet
        )
        transformers.Trainer(model, arguments, collate, dataset).train()

    make = partial(with_head, transformers.AutoModelForSequenceClassification)
    loader = DataLoader(rows, 5, shuffle=True, collate_fn=collate)
    settings = {"likelihood": "categorical", "members": 2, "resample": True, "device": "cpu"}
    boot = sh.Ensemble.fit(make, loader, train=train, **settings)
    torch.manual_seed(boot.members[1].seed_for("weights"))
    model = make()
    torch.manual_seed(boot.members[1].training_seed)
    train(model, [rows[row] for row in boot.members[1].rows(len(rows))])
    torch.testing.assert_close(model.state_dict(), boot.networks[1].state_dict())
    alone = torch.stack([network(**collate(rows[-1:])).logits[0] for network in boot.networks])
    torch.testing.assert_close(boot.predict(loader).mean[-1], alone.softmax(1).mean(0))


def test_padding_does_not_change_the_error_bars_of_tokens(tokenizer):
    model, rows = with_head(transformers.AutoModelForTokenClassification), reviews(tokenizer)
    for row in rows:
        row["labels"] = [-100, *[row["labels"]] * (len(row["input_ids"]) - 2), -100]
    collate = transformers.DataCollatorForTokenClassification(tokenizer)
    settings = {"likelihood": "categorical", "estimator": "ggn", "l2": 1.0, "rank": 30}
    stds = []
    for size in (5, 24):
        loader = DataLoader(rows, size, shuffle=True, collate_fn=collate)
        p = sh.Delta.fit(model, loader, weights="last_layer", **settings).predict(loader)
        stds.append(p.epistemic_std[collate(rows)["labels"] >= 0])
    torch.testing.assert_close(*stds, rtol=0.01, atol=0)
