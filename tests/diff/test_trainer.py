"""Runs of Hugging Face's Trainer on a pretrained model."""

import functools

import pytest
import torch
import transformers

import tensortap as tt

pytestmark = pytest.mark.slow
REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"


def train(folder, parts=1, resumed=None, dropout=0.1, is_summed=False, epsilon=1e-12):
    transformers.set_seed(0)
    settings = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        REPOSITORY, layer_norm_eps=epsilon, **settings
    )
    model.accepts_loss_kwargs = is_summed  # then Trainer leaves the averaging to the model
    tokens = torch.randint(1000, 20000, (32, 24), generator=torch.Generator().manual_seed(1))

    def collate(rows):
        batch = torch.stack([row["input_ids"] for row in rows])
        labels = batch[:, 0] % 2
        return {"input_ids": batch, "labels": labels}

    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=8 // parts,
        gradient_accumulation_steps=parts,
        max_steps=4,
        save_steps=2,
        save_strategy="steps" if dropout and not resumed else "no",
        use_cpu=True,
        disable_tqdm=True,
    )
    rows = [{"input_ids": x} for x in tokens]
    trainer = transformers.Trainer(model, arguments, collate, train_dataset=rows)
    trainer.train(resume_from_checkpoint=resumed)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    @functools.cache
    def record(again=False, **changes):
        folder = tmp_path_factory.mktemp("trainer")
        with tt.watch(eager=True, record=folder / "recording"):
            train(folder, **changes)
        return folder / "recording"

    return record


def test_against_itself_resumed_and_in_four_parts(recorded):
    whole = recorded()
    assert tt.diff(whole, recorded(again=True), exact=True).verdict == "match"
    report = tt.diff(whole, recorded(epsilon=1e-5))
    assert (report.culprit.kind, report.culprit.module) == ("number", "bert.embeddings.LayerNorm")

    checkpoint = whole.parent / "checkpoint-2"
    report = tt.diff(whole, recorded(resumed=checkpoint))
    assert report.verdict == "match" and "against A's iterations 2 to 3" in str(report), report
    (checkpoint / "optimizer.pt").unlink()
    report = tt.diff(whole, recorded(again=True, resumed=checkpoint))
    assert report.culprit.kind == "state" and "exp_avg" in report.culprit.values[0], report

    one = recorded(dropout=0.0)
    report = tt.diff(one, recorded(dropout=0.0, parts=4))
    assert report.verdict == "benign", report
    report = tt.diff(one, recorded(dropout=0.0, parts=4, is_summed=True))
    assert "4 times A's: summed where A averages" in str(report), report
