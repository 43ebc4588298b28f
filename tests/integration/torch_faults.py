"""usage: torch_faults.py FAULT

An ordinary training program for 4 ranks, in which rank 2 goes wrong at its third step.
"""

import os
import signal
import sys
import threading

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

dist.init_process_group("tutti")
RANK, FAULT = dist.get_rank(), sys.argv[1]
losses, counts = dist.new_group(group_desc="losses"), dist.new_group(group_desc="counts")


def strikes(fault, step):
    return (FAULT, RANK, step) == (fault, 2, 2)


class Batches(Dataset):
    def __len__(self):
        return 5

    def __getitem__(self, step):
        if strikes("loader", step):
            threading.Event().wait()
        return torch.full([8], float(step + RANK))


torch.manual_seed(0)
model = DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
for step, batch in enumerate(DataLoader(Batches(), num_workers=1)):
    if strikes("stop", step):
        os.kill(os.getpid(), signal.SIGSTOP)
    optimizer.zero_grad()
    (loss := model(batch).square().mean()).backward()
    optimizer.step()
    calls = [(loss.detach(), losses), (torch.tensor(len(batch)), counts)]
    for tensor, group in calls[::-1] if strikes("order", step) else calls[:1] if strikes("skip", step) else calls:
        dist.all_reduce(tensor, group=group)
print(f"trained to a loss of {loss.item():.4f}")
dist.destroy_process_group()
