"""Under Accelerate: torchrun --standalone --nproc-per-node 2 examples/frameworks/with_accelerate.py"""

import torch
from accelerate import Accelerator
from tensordict import TensorDict

import batchwire as bw
from batchwire.integrations.accelerate import prepare

accelerator = Accelerator(cpu=True)

torch.manual_seed(0)
points = torch.randn(1001, 2)
data = TensorDict({"x": points, "label": (points.sum(1) > 0).long()}, [1001])
model = torch.nn.Linear(2, 2)
optimizer, loader = torch.optim.SGD(model.parameters(), 0.5), bw.Loader(data, batch_size=25, shuffle=True)
model, optimizer, loader = prepare(accelerator, model, optimizer, loader)

for _ in range(3):
    for batch in loader:
        optimizer.zero_grad()
        accelerator.backward(torch.nn.functional.cross_entropy(model(batch["x"]), batch["label"]))
        optimizer.step()

with torch.no_grad():
    right = torch.cat([model(batch["x"]).argmax(1) == batch["label"] for batch in loader])
right = bw.td_all_gather(right, mode="cat")  # Ranks may be uneven, which accelerator.gather does not take.
accelerator.print(f"{int(right.sum())} of {len(right)} right")
accelerator.end_training()
