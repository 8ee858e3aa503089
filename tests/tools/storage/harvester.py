"""A writer for `test_harvest.py` to kill: FOLDER RANK RANKS STORE. It prints as each layer runs."""

import os
import sys
import time
from pathlib import Path

import torch
from torch import distributed, nn

import hookkit as hk
from hookkit.tools._storage import writer

STEPS = 120
AT = {"": "input.input", "0": "output", "2": ["input.0", "output"]}


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh())


def batch(step, rank):
    return torch.randn(1 + step % 5, 8, generator=torch.Generator().manual_seed(2 * step + rank))


def main(folder, rank, ranks, store):
    if ranks > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        distributed.init_process_group("gloo", Path(store).as_uri(), world_size=ranks, rank=rank)
        distributed.barrier()
    writer.SHARD_BYTES, model = 300, build()  # so that shards end in the middle of a call
    for layer in model:
        layer.register_forward_pre_hook(lambda *_: print(flush=True) or time.sleep(0.001))
    with hk.capture(model, at=AT, to=folder, resume=True, stop="forward") as acts:
        for step in range(len(acts.calls("")), STEPS):
            model(batch(step, rank))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
    os._exit(0)  # the other rank may be gone
