import itertools
import os
import signal
from unittest import mock

import lightning
import pytest
import torch
import torch.distributed as dist
from tensordict import NonTensorStack, TensorDict
from tensordict.nn import TensorDictModule

import batchwire as bw
from batchwire.integrations.lightning import Fabric
from tests.distributed.frameworks import interleaved, launched, linear, points, start
from tests.distributed.harness import RankDied
from tests.distributed.spmd import on_ranks
from tests.helpers import flat, lazy_device, python, rows_of, training_stages


@launched()
def three_epochs(options):
    loader = start(lightning.Fabric).setup_dataloaders(bw.Loader(points(23), 4, shuffle=True), **options)
    assert len(loader) == -(-23 // (4 * dist.get_world_size()))
    return [rows_of(loader) for _ in range(3)]


@pytest.mark.parametrize(("world", "options"), [(1, {}), (2, {}), (2, {"use_distributed_sampler": False})])
def test_stock_fabric_shards_once_and_reshuffles(ranks, world, options):
    alone = bw.Loader(points(23), 23, shuffle=True)
    for epoch in zip(*ranks.run(world, three_epochs, options), strict=True):
        assert interleaved(epoch) == flat(rows_of(alone))


@on_ranks(2)
@launched()
def test_batches_arrive_on_fabrics_device_with_their_batch_size(rank, world_size):
    fabric = start(lightning.Fabric)
    with mock.patch.object(type(fabric.strategy), "root_device", lazy_device()):
        batches = list(fabric.setup_dataloaders(bw.Loader(points(8), 2)))
    assert [(batch.batch_size, batch["x"].device.type) for batch in batches] == [((2,), "lazy")] * 2


@on_ranks(2)
@launched()
def test_a_workers_error_reaches_the_loop_and_the_wrapper_follows_a_model(rank, world_size):
    fabric = start(lightning.Fabric)
    samples = [{"x": 0.5}] * 8 + [{"x": [0.5]}] * 2
    loader = fabric.setup_dataloaders(bw.Loader(samples, 2, num_workers=2))
    loader.to(linear().bfloat16())
    assert loader.peek()["x"].dtype == loader.plan.schema["x"].dtype == torch.bfloat16
    with pytest.raises(bw.SchemaError, match=f'sample {8 + rank}.*"x"'):
        list(loader)


@on_ranks(2)
@launched()
def test_a_default_device_disturbs_neither_shuffle_nor_gather(rank, world_size):
    fabric, data = start(Fabric), points(12)
    with torch.device("meta"):
        batch = next(iter(fabric.setup_dataloaders(bw.Loader(data, 6, shuffle=True))))
        everyone = bw.td_all_gather(batch, mode="cat")
    assert (everyone == bw.Loader(data, 12, shuffle=True, shard=None).peek()).all()


def ranks_batch(rank):
    generator = torch.Generator().manual_seed(rank)
    leaves = [("a", torch.rand(10, 1, 3, generator=generator)), ("b", torch.rand(10, 2, 7, generator=generator))]
    return TensorDict(dict(leaves[:: 1 - 2 * rank]), [10])


@on_ranks(1, 2)
@launched()
def test_fabric_gathers_and_reduces_a_tensordict(rank, world_size):
    fabric, expected = start(Fabric), torch.stack([ranks_batch(peer) for peer in range(world_size)])
    gathered, reduced = fabric.all_gather(ranks_batch(rank)), fabric.all_reduce(ranks_batch(rank))
    assert (gathered.batch_size, reduced.batch_size) == ((world_size, 10), (10,))
    assert (gathered == expected).all()
    assert (reduced == expected.mean(0)).all()
    assert (fabric.all_reduce(ranks_batch(rank), reduce_op=None) == expected.sum(0)).all()


@on_ranks(1, 2)
@launched()
def test_tensordicts_in_containers_are_matched_by_key_and_the_rest_goes_as_before(rank, world_size):
    ours, stock = start(Fabric), start(lightning.Fabric)
    rest = {"tensor": torch.tensor([1.0 + rank]), "number": 2.0 * rank, "text": ["a"] * rank}
    for name in ("all_gather", "all_reduce"):
        pair = dict([("p", ranks_batch(rank)), ("q", -ranks_batch(rank))][:: 1 - 2 * rank])
        expected = getattr(stock, name)(bw.apply(rest, torch.Tensor, torch.clone))
        (got_pair,), got_rest = getattr(ours, name)(([pair], bw.apply(rest, torch.Tensor, torch.clone)))
        assert str(got_rest) == str(expected) == str(getattr(ours, name)(bw.apply(rest, torch.Tensor, torch.clone)))
        assert (got_pair["p"] == getattr(bw, f"td_{name}")(ranks_batch(rank))).all()
        assert (got_pair["q"] == -got_pair["p"]).all()

    last = world_size - 1
    received = ours.broadcast({"batch": ranks_batch(rank), "note": {rank}} if rank == last else None, src=last)
    assert (received["batch"].batch_size, received["note"]) == ((10,), {last})
    assert (received["batch"] == ranks_batch(last)).all()
    assert ours.broadcast(f"from {rank}") == "from 0"


@launched()
def through_forward(precision, inner):
    seen = []

    class Recording(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = TensorDictModule(linear(), ["x"], ["logits"])

        def forward(self, batch, scale):
            seen.append((batch.batch_size, batch["x"].dtype, batch["label"].dtype, scale.dtype))
            return self.layer(batch)

    fabric = start(Fabric, precision=precision)
    batch = points(5).set("name", NonTensorStack(*"abcde"))
    model = fabric.setup(Recording())
    output = model(batch, scale=torch.ones(()))
    fabric.backward(output["logits"].sum())
    assert seen == [((5,), inner, torch.int64, inner)]
    assert (output.batch_size, output["logits"].dtype, output["label"].dtype) == ((5,), torch.float32, torch.int64)
    assert list(output["name"]) == list("abcde")
    assert all(parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("precision", "inner"),
    [
        ("bf16-true", torch.bfloat16),
        ("bf16-mixed", torch.bfloat16),
        ("64-true", torch.float64),
        ("32-true", torch.float32),
    ],
)
def test_a_tensordict_goes_through_forward_whole_at_any_precision(ranks, precision, inner):
    ranks.run(2, through_forward, precision, inner)


@launched()
def accuracy():
    fabric, model = start(Fabric), linear()
    loader = fabric.setup_dataloaders(bw.Loader(points(101), 8))
    right = torch.cat([model(batch["x"]).argmax(1) == batch["label"] for batch in loader])
    counts = fabric.all_reduce(TensorDict(right=right.sum(), seen=torch.tensor(len(right))), reduce_op="sum")
    return int(counts["right"]), int(counts["seen"])


@pytest.mark.parametrize("world", [1, 2, 3])
def test_accuracy_is_exact_at_any_world_size(ranks, world):
    data = points(101)
    with torch.random.fork_rng():
        right = int((linear()(data["x"]).argmax(1) == data["label"]).sum())
    assert ranks.run(world, accuracy) == [(right, 101)] * world


@launched()
def train(dataset, checkpoint, die_at=None):
    fabric = start(lightning.Fabric)
    loader = fabric.setup_dataloaders(bw.Loader(dataset, 2, shuffle=True, stages=training_stages(8)))
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 10))
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters()))
    state = {"model": model, "optimizer": optimizer, "loader": loader, "step": 0}
    if checkpoint.exists():
        fabric.load(checkpoint, state)
    first = state["step"]
    while state["step"] < 4 * len(loader):
        for batch in loader:
            if state["step"] == die_at:
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
            optimizer.zero_grad()
            fabric.backward(torch.nn.functional.cross_entropy(model(batch["image"]), batch["label"]))
            optimizer.step()
            state["step"] += 1
            if state["step"] % 2 == 0:
                fabric.save(checkpoint, state)
    return first, [parameter.tolist() for parameter in model.parameters()]


@pytest.mark.parametrize("die_at", [5, 7], ids=["saved mid-epoch", "saved at an epoch's end"])
@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights_bit_for_bit(ranks, tiled, tmp_path, die_at):
    (_, unbroken), _ = ranks.run(2, train, tiled, tmp_path / "unbroken")
    assert all(
        isinstance(rank, RankDied) for rank in ranks.run(2, train, tiled, tmp_path / "c", die_at, may_die=(0, 1))
    )
    assert ranks.run(2, train, tiled, tmp_path / "c") == [(die_at - 1, unbroken)] * 2


def test_the_wrapper_can_be_rolled_back_to_an_earlier_state():
    loader = lightning.Fabric(accelerator="cpu").setup_dataloaders(bw.Loader(points(20), 4, shuffle=True))
    loop = iter(loader)
    list(itertools.islice(loop, 2))
    state = loader.state_dict()
    following = [rows_of(loop), rows_of(loader), rows_of(loader)]
    loader.load_state_dict(state)
    assert [rows_of(loader) for _ in following] == following


SPAWNED = """
import sys, lightning, torch, batchwire as bw
from batchwire.integrations.lightning import Fabric, precision_plugin

def under_fabric(fabric, loader):
    batch = torch.cat(list(fabric.setup_dataloaders(loader)))
    fabric.print(fabric.all_gather(batch)["label"].tolist())

class Model(lightning.LightningModule):
    def test_step(self, batch):
        assert batch["image"].dtype == torch.bfloat16
        self.log("seen", float(len(batch)), reduce_fx="sum", sync_dist=True)

if __name__ == "__main__":
    loader = bw.Loader(sys.argv[1], 3, stages=[bw.stages.CenterCrop(8), bw.stages.Normalize(0.5, 0.5)])
    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp_spawn"}
    Fabric(precision="bf16-true", **options).launch(under_fabric, loader)
    plugin = precision_plugin("bf16-true")
    trainer = lightning.Trainer(plugins=plugin, logger=False, enable_progress_bar=False, **options)
    print(trainer.test(Model(), loader, verbose=False))
"""


@pytest.mark.slow
def test_a_loader_built_before_launch_is_spawned_and_then_sharded(tiled, tmp_path):
    (tmp_path / "spawned.py").write_text(SPAWNED)
    printed = python(tmp_path / "spawned.py", tiled._source._folder, cwd=tmp_path)
    assert "[[0, 1, 2, 6, 7], [3, 4, 5, 8, 9]]" in printed  # Some releases of gloo print as well.
    assert printed.endswith("[{'seen': 10.0}]\n")


def test_the_wrapper_counts_on_from_a_chosen_epoch():
    loader = lightning.Fabric(accelerator="cpu").setup_dataloaders(bw.Loader(points(20), 4, shuffle=True))
    epochs = [rows_of(loader) for _ in range(3)]
    loader.set_epoch(0)
    assert [rows_of(loader) for _ in epochs] == epochs
