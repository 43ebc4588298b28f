"""usage: torch_fork.py RANKS SCRIPT [ARGUMENT ...]

Starts a script's ranks with the variables and the store that torchrun gives them. It imports PyTorch only once, and it
lets the survivors of a failure go on.
"""

import os
import runpy
import socket
import sys

import torch._dynamo  # the optimizers import it

import tutti.torch  # noqa: F401

listener = socket.create_server(("127.0.0.1", 0))
host, port = listener.getsockname()
os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
os.environ["WORLD_SIZE"], sys.argv = sys.argv[1], sys.argv[2:]
children = []
for rank in range(int(os.environ["WORLD_SIZE"])):
    os.environ["RANK"] = str(rank)
    children.append(os.fork())
    if not children[-1]:
        # The script's variables stay alive until Python shuts down, as they would in a process of its own.
        variables = runpy.run_path(sys.argv[0], run_name="__main__")
        sys.exit()
store = torch.distributed.TCPStore(host, port, is_master=True, master_listen_fd=listener.detach())
for rank, child in enumerate(children):
    print(f"rank {rank} ended {os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])}", flush=True)
