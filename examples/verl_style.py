"""A driver in verl's spellings. With verl's imports in place of these, it prints the same."""

import ray
import torch

from controller import (
    Dispatch,
    RayClassWithInitArgs,
    RayResourcePool,
    RayWorkerGroup,
    Worker,
    create_colocated_worker_cls,
    make_nd_compute_dataproto_dispatch_fn,
    register,
)
from dataproto import DataProto, pad_dataproto_to_divisor, unpad_dataproto


@ray.remote
class Writer(Worker):
    def __init__(self, suffix):
        super().__init__()
        self.suffix, self.offset = suffix, 0

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def set_offset(self, offset):
        self.offset = offset

    @register(dispatch_mode=Dispatch.DP_COMPUTE_PROTO, blocking=False)
    def write(self, data):
        texts = [name + self.suffix for name in data.non_tensor_batch["name"]]
        return DataProto.from_dict({"tokens": data.batch["ids"] + self.offset}, {"text": texts})


@ray.remote
class Judge(Worker):
    def __init__(self):
        super().__init__()
        # Both ranks hold one replica, as tensor-parallel ranks do.
        self._register_dispatch_collect_info("judge", dp_rank=0, is_collect=self.rank == 0)

    @register(dispatch_mode=make_nd_compute_dataproto_dispatch_fn(mesh_name="judge"))
    def judge(self, data):
        return DataProto.from_dict({"score": data.batch["tokens"].sum(-1)})


roles = {"writer": RayClassWithInitArgs(Writer, suffix="!"), "judge": RayClassWithInitArgs(Judge)}
pool = RayResourcePool([2], use_gpu=False, max_colocate_count=1)
group = RayWorkerGroup(pool, create_colocated_worker_cls(roles), device_name="cpu")
groups = group.spawn(prefix_set=roles.keys())
writer, judge = groups["writer"], groups["judge"]

batch = DataProto.from_dict({"ids": torch.arange(6).view(3, 2)}, {"name": ["a", "b", "c"]})
batch, pad_size = pad_dataproto_to_divisor(batch, writer.world_size)
writer.set_offset(10)
batch.union(writer.write(batch).get())
batch = unpad_dataproto(batch.union(judge.judge(batch)), pad_size)
print([(row.non_tensor_batch["text"], int(row.batch["score"])) for row in batch])
