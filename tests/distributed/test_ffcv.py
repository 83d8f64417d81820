import lightning
import pytest
import torch
import torch.distributed as dist

from batchwire.ffcv.loader import Loader, OrderOption
from batchwire.ffcv.transforms import Squeeze
from tests.distributed.frameworks import interleaved, launched, start
from tests.ffcv.pipelines import PIPELINES, ROWS, column, write_files
from tests.helpers import flat, rows_of


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("ffcv"))


@launched()
def through_fabric(name, path):
    fabric = start(lightning.Fabric)
    epochs = [list(fabric.setup_dataloaders(loader)) for loader in PIPELINES[name](path, fabric.device)]
    for other in epochs[1:]:
        assert all(torch.equal(column(other, key), column(epochs[0], key)) for key in ("image", "label"))
    return len(epochs[0]), column(epochs[0], "label").flatten().tolist()


@pytest.mark.parametrize(
    ("name", "steps", "samples"), [("small", 3, ROWS), ("training", 2, 16), ("validation", 3, ROWS)]
)
def test_fabric_shows_each_sample_once_in_every_order(ranks, files, name, steps, samples):
    lengths, rows = zip(*ranks.run(2, through_fabric, name, files[name]), strict=True)
    assert lengths == (steps, steps)
    assert len(flat(rows)) == len(set(flat(rows))) == samples


def labels(path, **options):
    return Loader(path, 4, pipelines={"image": None, "label": [Squeeze()]}, **options)


@launched()
def wrapped(path):
    fabric = start(lightning.Fabric)
    loader = fabric.setup_dataloaders(labels(path, order=OrderOption.RANDOM, drop_last=False))
    next(iter(loader))
    state = loader.state_dict()
    list(loader)
    loader.load_state_dict(state)
    rest = rows_of(loader, "label")
    even = rows_of(loader.filter("label", lambda label: label % 2 == 0), "label")
    alone = rows_of(labels(path, distributed=False, drop_last=False), "label")
    return rest, even, alone


def test_state_filter_and_distributed_false_on_two_ranks(ranks, files):
    rest, even, alone = zip(*ranks.run(2, wrapped, files["training"]), strict=True)
    order = flat(rows_of(labels(files["training"], order=OrderOption.RANDOM, drop_last=False), "label"))
    assert interleaved(rest) == order[8:]
    assert sorted(interleaved(even)) == list(range(0, ROWS, 2))
    assert flat(alone[0]) == flat(alone[1]) == list(range(ROWS))


class Echo(lightning.LightningModule):
    def __init__(self, path):
        super().__init__()
        self.path, self.layer = path, torch.nn.Linear(1, 1)

    def predict_dataloader(self):
        return labels(self.path, order=OrderOption.RANDOM, seed=5)

    def predict_step(self, batch):
        return batch["label"].tolist()


@launched()
def predict(path, from_hook):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer, model = lightning.Trainer(accelerator="cpu", devices=dist.get_world_size(), **quiet), Echo(path)
    return trainer.predict(model, None if from_hook else model.predict_dataloader())


@pytest.mark.parametrize("from_hook", [False, True])
def test_trainer_rebuilds_the_loader_with_its_pipelines(ranks, files, from_hook):
    order = flat(rows_of(labels(files["training"], order=OrderOption.RANDOM, seed=5, drop_last=False), "label"))
    assert interleaved(ranks.run(2, predict, files["training"], from_hook)) == order
