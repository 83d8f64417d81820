"""GRPO on two ranks, in which a tiny language model learns to copy its prompt: python examples/rl/grpo.py

A prompt is a few letters. Each rank samples a group of answers to each of its prompts, and an answer is rewarded for
the letters that it copies and for stopping in time. Rows differ in length, so they are jagged. The ranks balance them
by their tokens, and train on them in micro-batches.
"""

import argparse
import contextlib
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch import nn
from torch.distributions import Categorical
from torch.nn.parallel import DistributedDataParallel

import batchwire as bw

ALPHABET = "abcd."  # The full stop ends a prompt, and an answer.
STOP, LONGEST = ALPHABET.index("."), 5  # tokens in a prompt or an answer
RANKS, PROMPTS, GROUP = 2, 16, 8  # Each rank samples PROMPTS x GROUP rows in a step.
MAX_TOKENS, EPOCHS, CLIP = 512, 2, 0.2


class Model(nn.Module):
    """One causal transformer layer. Positions count from the prompt's start, and again from the answer's."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.token, self.position = nn.Embedding(len(ALPHABET), width), nn.Embedding(2 * LONGEST, width)
        self.layer = nn.TransformerEncoderLayer(width, 4, 2 * width, dropout=0, batch_first=True, norm_first=True)
        self.head = nn.Linear(width, len(ALPHABET))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """Returns the logits of the token after each of `tokens`, which are `[rows, length]`."""
        places, stop = torch.arange(tokens.shape[1]), (tokens == STOP).int().argmax(1, keepdim=True)
        positions = torch.where(places < stop, places, LONGEST + places - stop).clamp(max=2 * LONGEST - 1)
        mask = nn.Transformer.generate_square_subsequent_mask(len(places))
        return self.head(self.layer(self.token(tokens) + self.position(positions), mask))


def jagged(rows: list[torch.Tensor]) -> torch.Tensor:
    return torch.nested.nested_tensor(rows, layout=torch.jagged)


def spell(tokens: torch.Tensor) -> str:
    return "".join(ALPHABET[token] for token in tokens.tolist())


@torch.no_grad()
def sample(model: Model) -> TensorDict:
    """Returns a row for each answer. Its tokens are the prompt's, and then the answer's up to its full stop."""
    starts = torch.randint(2, LONGEST + 1, (PROMPTS, 1))
    prompts = torch.randint(STOP, (PROMPTS, 2 * LONGEST)).masked_fill(torch.arange(2 * LONGEST) >= starts - 1, STOP)
    tokens, starts = prompts.repeat_interleave(GROUP, 0), starts.repeat_interleave(GROUP)
    rows, log_probs = torch.arange(len(tokens)), torch.zeros(tokens.shape)
    ends = starts + LONGEST
    for place in starts + torch.arange(LONGEST)[:, None]:
        policy = Categorical(logits=model(tokens[:, : place.max()])[rows, place - 1])
        tokens[rows, place] = token = policy.sample()
        log_probs[rows, place] = policy.log_prob(token)
        ends = torch.where(token == STOP, torch.minimum(ends, place + 1), ends)
    return TensorDict(
        tokens=jagged([row[:end] for row, end in zip(tokens, ends, strict=True)]),
        log_prob=jagged([row[:end] for row, end in zip(log_probs, ends, strict=True)]),
        text=[spell(row[:end]) for row, end in zip(tokens, ends, strict=True)],
        start=starts,
        length=ends,
        batch_size=[len(tokens)],
    )


def reward_of(text: str) -> float:
    """The share of places at which the answer is the same as the prompt."""
    split = text.index(".") + 1
    prompt, answer = text[:split], text[split:]
    return sum(a == b for a, b in zip(prompt, answer, strict=False)) / max(len(prompt), len(answer))


def summed_loss(model: nn.Module, part: TensorDict) -> torch.Tensor:
    """The clipped policy loss, summed over the answers' tokens."""
    tokens, before = part["tokens"].to_padded_tensor(STOP), part["log_prob"].to_padded_tensor(0)
    ratio = (Categorical(logits=model(tokens[:, :-1])).log_prob(tokens[:, 1:]) - before[:, 1:]).exp()
    advantage, places = part["advantage"][:, None], torch.arange(1, tokens.shape[1])
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    return -gain[(places >= part["start"][:, None]) & (places < part["length"][:, None])].sum()


def train(rank: int, store: str, steps: int, seed: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=RANKS)
    torch.manual_seed(seed * RANKS + rank)
    model = DistributedDataParallel(Model())  # Every rank now has rank 0's weights.
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)

    for step in range(1, steps + 1):
        rollouts = sample(model.module)
        reward = torch.tensor([reward_of(text) for text in rollouts["text"]]).view(PROMPTS, GROUP)
        advantage = (reward - reward.mean(1, keepdim=True)) / (reward.std(1, keepdim=True) + 1e-6)
        rollouts["advantage"] = advantage.flatten()
        totals = {"reward": reward.mean(), "tokens": (rollouts["length"] - rollouts["start"]).sum()}
        totals = bw.td_all_reduce(totals, {"reward": "mean", "tokens": "sum"})

        # With equal counts no micro-batch is empty, which a model would have to allow for.
        balanced, _ = bw.td_balance(rollouts, rollouts["length"], equal_counts=True)
        parts = bw.micro_batches(balanced, balanced["length"], MAX_TOKENS)
        for _ in range(EPOCHS):
            optimizer.zero_grad()
            for number, (part, _) in enumerate(parts, 1):
                with model.no_sync() if number < len(parts) else contextlib.nullcontext():
                    # DDP averages over the ranks, so this gives the mean over all ranks' tokens.
                    (summed_loss(model, part) * RANKS / totals["tokens"]).backward()
            optimizer.step()
        if rank == 0 and (step == 1 or step % 10 == 0):
            print(f"step {step}: reward {totals['reward']:.2f}, such as {rollouts['text'][0]}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100, help="rounds of sampling and training")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (Path(folder, "store").as_uri(), arguments.steps, arguments.seed), RANKS)
