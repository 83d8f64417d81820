"""Two ranks under Fabric, in bfloat16, with a checkpoint. Stop it at any time, and run it again to go on.

python examples/frameworks/with_fabric.py run.ckpt
"""

import sys
from pathlib import Path

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

import batchwire as bw
from batchwire.integrations.lightning import Fabric

fabric = Fabric(accelerator="cpu", devices=2, precision="bf16-mixed")
fabric.launch()
checkpoint = Path(sys.argv[1] if len(sys.argv) > 1 else "run.ckpt")

torch.manual_seed(0)
points = torch.randn(1001, 2)
data = TensorDict({"x": points, "label": (points.sum(1) > 0).long()}, [1001])
loader = fabric.setup_dataloaders(bw.Loader(data, batch_size=25, shuffle=True, device=fabric.device))
model = TensorDictModule(torch.nn.Linear(2, 2), in_keys=["x"], out_keys=["logits"])
model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.5))

state = {"model": model, "optimizer": optimizer, "loader": loader, "step": 0}
if checkpoint.exists():
    fabric.load(checkpoint, state)
while state["step"] < 3 * len(loader):
    for batch in loader:
        batch = model(batch)
        optimizer.zero_grad()
        fabric.backward(torch.nn.functional.cross_entropy(batch["logits"], batch["label"]))
        optimizer.step()
        state["step"] += 1
        if state["step"] % 10 == 0:
            fabric.save(checkpoint, state)

with torch.no_grad():
    everyone = bw.td_all_gather(torch.cat([model(batch) for batch in loader]), mode="cat")
fabric.print(f"{int((everyone['logits'].argmax(1) == everyone['label']).sum())} of {len(everyone)} right")
