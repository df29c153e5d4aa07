"""The `torch.distributed` group in which the ranks of a learning role sum their gradients."""

import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from dataproto import DataProtoError


def join(device: torch.device) -> None:
    if "DATAPROTO_GROUP_ID" not in os.environ:
        raise DataProtoError("The local backend has no collectives: give a learning role one rank.")
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    # On one node, meet through a file: torch's TCP store would listen on every interface, and ask
    # the DNS for its peers' names. The file stays, since every later subgroup meets there too.
    is_one_node = int(os.environ["LOCAL_WORLD_SIZE"]) == size
    store, _, _ = next(dist.rendezvous(_file().as_uri() if is_one_node else "env://", rank, size))
    if device.type == "cuda":
        claim_gpu(store, rank, str(torch.cuda.get_device_properties(device).uuid))
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)


def claim_gpu(store: dist.Store, rank: int, gpu: str) -> None:
    """Raise if another rank has this GPU. NCCL would fail only at the first collective."""
    owner = int(store.compare_set(f"gpu/{gpu}", "", str(rank)))
    if owner != rank:
        raise DataProtoError(
            f"Ranks {owner} and {rank} are on one GPU, which NCCL does not allow. "
            "Give each rank of a learning role a whole GPU."
        )


def leave() -> None:
    if dist.is_initialized():
        dist.barrier()  # No rank needs the store after this.
        dist.destroy_process_group()
        _file().unlink(missing_ok=True)


def _file() -> Path:
    return Path(tempfile.gettempdir(), f"dataproto-{os.environ['DATAPROTO_GROUP_ID']}")
