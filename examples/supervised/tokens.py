"""Makes up reviews of any length, packs their tokens, and trains a GRU to tell whether each is mostly praise.

Tokens are stored without padding. Each batch is padded to its longest review, and has the true lengths beside it.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn
from tqdm import tqdm

import batchwire as bw

THINGS, PRAISE, BLAME = ("plot", "cast", "music", "ending"), ("good", "great", "fresh"), ("bad", "dull", "stale")
WORDS = ("<pad>", "the", "was", "not", "very", *THINGS, *PRAISE, *BLAME)
PAD = WORDS.index("<pad>")


def review(seed: int) -> dict:
    """One, three or five remarks. "not" turns a remark around, so counting words is no help."""
    rng = np.random.default_rng(seed)
    words, score = [], 0
    for _ in range(rng.choice([1, 3, 5])):
        praises, negated, stressed = (rng.random(3) < 0.5).tolist()
        words += ["the", rng.choice(THINGS), "was", *["not"] * negated, *["very"] * stressed]
        words.append(rng.choice(PRAISE if praises else BLAME))
        score += 1 if praises != negated else -1
    return {"tokens": [WORDS.index(word) for word in words], "label": int(score > 0)}


class Reader(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.embed = nn.Embedding(len(WORDS), width, padding_idx=PAD)
        self.gru = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, 2)

    def forward(self, tokens: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        states, _ = self.gru(self.embed(tokens))
        real = torch.arange(tokens.shape[1], device=tokens.device) < lengths[:, None]  # Also an attention mask.
        return self.head((states * real[..., None]).sum(1))


@torch.no_grad()
def accuracy(model: nn.Module, loader: bw.Loader) -> float:
    right = [model(batch["tokens"], batch["tokens_length"]).argmax(1) == batch["label"] for batch in loader]
    return torch.cat(right).double().mean().item()


def main(folder: Path, epochs: int) -> None:
    fields = {"tokens": bw.fields.Ragged("int32", pad_value=PAD)}
    bw.write(folder / "train", map(review, range(3200)), fields)
    bw.write(folder / "test", map(review, range(3200, 3700)), fields)
    train, test = bw.Loader(folder / "train", 64, shuffle=True), bw.Loader(folder / "test", 256)

    first = train.peek()  # "tokens": [64, longest], "label": [64], "tokens_length": [64]
    for row in first[:3]:
        text = " ".join(WORDS[token] for token in row["tokens"][: row["tokens_length"]])
        print(f"{row['tokens_length']:2} of {len(row['tokens'])} tokens, label {row['label']}: {text}")

    torch.manual_seed(0)
    model = Reader()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-2, total_steps=epochs * len(train))
    print(f"Accuracy before training: {accuracy(model, test):.1%}")
    with tqdm(total=epochs * len(train), desc="Training", unit=" steps") as bar:
        for _ in range(epochs):
            for batch in train:
                loss = nn.functional.cross_entropy(model(batch["tokens"], batch["tokens_length"]), batch["label"])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                schedule.step()
                bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
                bar.update()
    print(f"Accuracy on held-out reviews: {accuracy(model, test):.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=6)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:  # Windows keeps mapped files.
        main(Path(scratch), parser.parse_args().epochs)
