"""Two ranks under Lightning's Trainer, in float64: python examples/frameworks/with_trainer.py"""

import lightning
import torch
from tensordict import TensorDict

import batchwire as bw
from batchwire.integrations.lightning import precision_plugin


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 2)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.layer(batch["x"]), batch["label"])

    def test_step(self, batch):
        self.log(
            "right",
            (self.layer(batch["x"]).argmax(1) == batch["label"]).sum().double(),
            reduce_fx="sum",
            sync_dist=True,
        )
        self.log("seen", float(len(batch)), reduce_fx="sum", sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)


if __name__ == "__main__":
    torch.manual_seed(0)
    points = torch.randn(1001, 2)
    data = TensorDict({"x": points, "label": (points.sum(1) > 0).long()}, [1001])
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        plugins=precision_plugin("64-true"),
        max_epochs=3,
        logger=False,
        enable_checkpointing=False,
    )
    model = Classifier()
    trainer.fit(model, bw.Loader(data, batch_size=25, shuffle=True))
    (scores,) = trainer.test(model, bw.Loader(data, batch_size=25), verbose=False)
    if trainer.is_global_zero:
        print(f"{scores['right']:.0f} of {scores['seen']:.0f} right")
