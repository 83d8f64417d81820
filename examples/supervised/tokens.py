"""Tokenises two corpora once, packs and mixes them, and trains a small Llama on two ranks. It stops once, and resumes.

The corpora are made up, so nothing is downloaded. It needs the `transformers` extra.
"""

import argparse
import itertools
import json
import random
import tempfile
from pathlib import Path

import tokenizers
import torch
import torch.distributed as dist
import transformers

import batchwire as bw

WEIGHTS = {"stories": 0.7, "sums": 0.3}
RANKS, LENGTH, BATCH_SIZE = 2, 64, 8
PAD, END = "<pad>", "<end>"


def story(rng: random.Random) -> str:
    hero = rng.choice(["fox", "owl", "hare", "crow"])
    deeds = ["ran to the river", "sang in the rain", "hid under a leaf", "ate a plum"]
    return " ".join(f"the {hero} {rng.choice(deeds)} ." for _ in range(rng.randint(1, 14)))


def sums(rng: random.Random) -> str:
    pairs = [(rng.randrange(5), rng.randrange(5)) for _ in range(rng.randint(1, 5))]
    return " ".join(f"{a} + {b} = {a + b} ;" for a, b in pairs)


def make_up_corpora(folder: Path) -> None:
    rng = random.Random(0)
    for name, text, count in ("stories", story, 1500), ("sums", sums, 500):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text(rng)}) + "\n" for _ in range(count)))


def tokenise(folder: Path) -> None:
    """Stores the tokens of each document, unpadded and unpacked. They then serve any length of row."""
    corpora = {name: bw.open(folder / f"{name}.jsonl")["text"] for name in WEIGHTS}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    trainer = tokenizers.trainers.WordLevelTrainer(special_tokens=[PAD, END], show_progress=False)
    tokenizer.train_from_iterator(itertools.chain(*corpora.values()), trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    for name, texts in corpora.items():
        documents = ({"input_ids": tokenizer.encode(text).ids} for text in texts)
        bw.write(folder / name, documents, {"input_ids": bw.fields.Ragged("uint16")})


def train(rank: int, folder: Path, last_step: int) -> None:
    dist.init_process_group("gloo", (folder / f"ranks-{last_step}").as_uri(), rank=rank, world_size=RANKS)
    torch.set_num_threads(1)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    pad, end = tokenizer.token_to_id(PAD), tokenizer.token_to_id(END)

    # Packed rows are equally long, so the weights are shares of the tokens.
    packed = {
        name: bw.open(folder / name).pack_sequences(LENGTH, pad_value=pad, separator=end, overflow="split")
        for name in WEIGHTS
    }
    loader = bw.Loader(bw.mix(packed, WEIGHTS), BATCH_SIZE, shuffle=True, drop_last=True)

    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=tokenizer.get_vocab_size(), **sizes))
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    stateful, checkpoint, step = {"model": model, "optimizer": optimizer, "loader": loader}, folder / "checkpoint.pt", 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        step = saved["step"]
        for name, part in stateful.items():
            part.load_state_dict(saved[name])
    if rank == 0:
        print(f"Steps {step + 1} to {last_step}, with {len(loader)} in an epoch")

    parallel = torch.nn.parallel.DistributedDataParallel(model)
    while step < last_step:
        for batch in itertools.islice(loader, last_step - step):
            # Each token of the whole step weighs the same, on whichever rank it is.
            targets = bw.td_all_reduce((batch["labels"] != -100).sum(), op="sum")
            # With a cache or an attention mask, the documents of a row would attend to each other.
            loss = parallel(**batch, use_cache=False, num_items_in_batch=targets / RANKS).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            mean = bw.td_all_reduce(loss.detach(), op="mean")
            if rank == 0 and (step == 1 or step % 10 == 0):
                print(f"step {step:3}: loss {mean:.4f}")
    if rank == 0:  # One rank's loader state serves any number of ranks.
        torch.save({"step": step, **{name: part.state_dict() for name, part in stateful.items()}}, checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stops", type=int, nargs="+", default=[50, 120], help="the step at which each run ends")
    stops = parser.parse_args().stops
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:  # Windows keeps mapped files.
        make_up_corpora(Path(scratch))
        tokenise(Path(scratch))
        for stop in stops:
            torch.multiprocessing.spawn(train, (Path(scratch), stop), RANKS)
