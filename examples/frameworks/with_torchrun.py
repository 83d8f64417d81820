"""Plain DDP on a torch dataset: torchrun --standalone --nproc-per-node 2 examples/frameworks/with_torchrun.py"""

import torch
import torch.distributed as dist

import batchwire as bw

dist.init_process_group("gloo")

torch.manual_seed(0)
points = torch.randn(1001, 2)
dataset = torch.utils.data.TensorDataset(points, (points.sum(1) > 0).long())
loader = bw.Loader(dataset, batch_size=25, shuffle=True)  # No DistributedSampler, and no set_epoch.
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
optimizer = torch.optim.SGD(model.parameters(), 0.5)

for _ in range(3):
    for batch in loader:
        x, label = batch.values()
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), label).backward()
        optimizer.step()

with torch.no_grad():
    right = torch.cat([model(batch["0"]).argmax(1) == batch["1"] for batch in loader])
right = bw.td_all_gather(right, mode="cat")
if dist.get_rank() == 0:
    print(f"{int(right.sum())} of {len(right)} right")
dist.destroy_process_group()
