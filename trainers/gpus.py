"""Find out that the GPUs do not suffice before minutes go into loading models."""

import torch

from controller import ResourceError, Worker, WorkerGroup
from dataproto import DataProtoError
from trainers.config import Config


class _GpuUser(Worker):
    def __init__(self) -> None:
        if not torch.cuda.is_available():
            raise DataProtoError("A worker's torch sees no GPU. Ask for none, with gpus = 0.")


def check_gpus(config: Config) -> None:
    """Reserve the GPUs of all roles at once, for workers that load nothing, and give them back."""
    if not config.gpus:
        return
    if config.backend == "ray" and config.workers > 1 and config.gpus <= 0.5:
        raise DataProtoError(
            f"With gpus = {config.gpus:g}, Ray puts two ranks of the actor on one GPU, which NCCL "
            "does not allow. Set gpus = 1, or workers = 1."
        )
    roles = ["actor", "reference"]
    roles += ["critic"] * (config.algorithm == "ppo") + ["generator"] * (config.ahead > 0)
    ranks = len(roles) * config.workers
    try:
        WorkerGroup(_GpuUser, ranks, backend=config.backend, gpus=config.gpus).close()
    except ResourceError as error:
        raise ResourceError(
            f"The roles {', '.join(roles)} need {ranks * config.gpus:g} GPUs together. With "
            f"workers = 1 and gpus = {0.3 if len(roles) < 4 else 0.25} they share one. {error}"
        ) from error
