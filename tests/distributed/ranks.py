"""Real processes that talk over loopback, which stay up and run one function after another."""

import datetime
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.distributed as dist


class Ranks:
    def __init__(self, count, folder, backend="gloo"):
        context = multiprocessing.get_context("forkserver" if backend == "gloo" else "spawn")
        context.set_forkserver_preload(["faltung", "torch.distributed.fsdp", "torch._dynamo"])
        self.pools = [
            ProcessPoolExecutor(1, context, _join, (backend, rank, count, folder / "store"))
            for rank in range(count)
        ]

    def run(self, function, *arguments):
        futures = [pool.submit(function, *arguments) for pool in self.pools]
        errors = [future.exception() for future in futures]
        # A rank that fails leaves the others to time out, which tells less.
        for error in sorted(filter(None, errors), key=lambda error: "Timed out" in str(error)):
            raise error

    def close(self):
        self.run(dist.destroy_process_group)
        for pool in self.pools:
            pool.shutdown()


def device():
    """Where this rank keeps its tensors."""
    return "cpu" if dist.get_backend() == "gloo" else "cuda"


def _join(backend, rank, count, store):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    torch.set_num_threads(1)
    if backend != "gloo":
        torch.cuda.set_device(rank % torch.cuda.device_count())
        torch.backends.cudnn.allow_tf32 = False
    timeout = datetime.timedelta(minutes=2)
    dist.init_process_group(backend, f"file://{store}", timeout, count, rank)
