"""Trains one model on all ranks. Start it with `torchrun --nproc-per-node 2 train.py`."""

import torch
import torch.distributed as dist

dist.init_process_group("tutti")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
torch.manual_seed(dist.get_rank())
for _ in range(50):
    inputs = torch.randn(32, 64)
    loss = (model(inputs) - inputs[:, :1]).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

first = model.module.weight.detach().clone()
dist.broadcast(first, 0)
print(f"loss {loss.item():.1e}, and the ranks {'agree' if first.equal(model.module.weight) else 'differ'}")
dist.destroy_process_group()
