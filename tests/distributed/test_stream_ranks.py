"""Streams on several ranks, and under the frameworks."""

import itertools

import lightning
import pytest
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint

import batchwire as bw
from batchwire.integrations.lightning import ExactResume
from tests.distributed.frameworks import interleaved, launched, points
from tests.distributed.spmd import on_ranks
from tests.distributed.test_trainer import Model, trainer
from tests.helpers import flat, rows_of


def uneven(rank, **options):
    """Rank 0 has 4 samples, and rank 1 has 9."""
    data = bw.stream(lambda: ({"row": 100 * rank + row} for row in range(4 + 5 * rank)), sharded=True)
    return bw.Loader(data, 2, **options)


@on_ranks(2)
def test_ranks_whose_streams_end_unevenly_take_the_same_steps_and_are_told(rank, world_size):
    whole = [[[0, 1], [2, 3], [], [], []], [[100, 101], [102, 103], [104, 105], [106, 107], [108]]][rank]
    for drop_last, expected, message in ((False, whole, "batches of size 0"), (True, whole[:2], "are left out")):
        loader = uneven(rank, drop_last=drop_last)
        with pytest.warns(UserWarning, match=f"ended on 1 of 2 ranks.*{message}"):
            rows = rows_of(dist.barrier() or batch for batch in loader)
        assert rows == expected
        assert (loader.state_dict()["epoch"], loader.state_dict()["position"]) == (1, 0)


@on_ranks(2)
def test_every_rank_resumes_from_its_own_state_or_from_rank_0s(rank, world_size):
    with pytest.warns(UserWarning, match="size 0"):
        expected = rows_of(uneven(rank))
    for steps, whose in itertools.product((1, 3), (rank, 0)):
        broken, other, states = uneven(rank), uneven(rank), [None] * world_size
        rows = rows_of(itertools.islice(broken, steps))
        dist.all_gather_object(states, broken.state_dict())
        other.load_state_dict(states[whose])
        assert rows + rows_of(other) == expected


@on_ranks(2)
def test_ranks_that_would_shuffle_a_stream_differently_are_named(rank, world_size):
    data = bw.stream(lambda: iter(points(9)), sharded=False, shuffle_buffer=4)
    with pytest.raises(bw.MismatchError, match="the seed is"):
        list(bw.Loader(data, 2, seed=rank))


def streamed(size=4):
    return bw.Loader(bw.stream(lambda: iter(points(23)), sharded=False, shuffle_buffer=10), size)


@launched()
def fit(folder, checkpoint=None):
    saving = [
        ModelCheckpoint(folder, "step{step}", every_n_train_steps=1, save_top_k=-1, auto_insert_metric_name=False),
        ModelCheckpoint(folder, "epoch{epoch}", save_top_k=-1, auto_insert_metric_name=False),
    ]
    model = Model()
    callbacks = [ExactResume(), *([] if checkpoint else saving)]
    trainer(callbacks=callbacks, default_root_dir=folder).fit(model, streamed(), ckpt_path=checkpoint)
    return [rows for _, rows in model.seen]


def test_trainer_shards_a_stream_once_and_resumes_it(ranks, tmp_path):
    unbroken, alone = ranks.run(2, fit, tmp_path), streamed(23)
    assert interleaved(unbroken) == flat(flat(rows_of(alone) for _ in range(3)))
    for name, steps in {"step1": 1, "step3": 3, "step5": 5, "epoch0": 3, "epoch1": 6}.items():
        assert ranks.run(2, fit, tmp_path, tmp_path / f"{name}.ckpt") == [rows[steps:] for rows in unbroken], name


@launched()
def predict_and_set_up():
    predicted = trainer().predict(Model(), streamed())
    fabric = lightning.Fabric(accelerator="cpu", devices=dist.get_world_size())
    fabric.launch()
    return rows_of(predicted), rows_of(fabric.setup_dataloaders(streamed()))


def test_predict_and_fabric_give_each_sample_once(ranks):
    for rows in zip(*ranks.run(2, predict_and_set_up), strict=True):
        assert interleaved(rows) == flat(rows_of(streamed(23)))
