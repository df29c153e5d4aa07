"""Which elements of a tensor a rank holds, and where two such boxes meet."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dataproto import DataProtoError

Shape = tuple[int, ...]
Box = tuple[range, ...]  # the positions in each dimension
Slices = tuple[slice, ...]

PLAIN = (Tensor, torch.nn.Parameter)


class Layout(NamedTuple):
    """How a local tensor lies in the whole."""

    shape: Shape  # of the whole
    box: Box
    is_replica: bool = False  # Another rank of its mesh stores the same elements.
    may_repeat: bool = True  # Ranks that it knows nothing of may hold the same elements.


class Layouts:
    """Finds layouts, and remembers them: torch is slow at it, and a model has few kinds."""

    def __init__(self) -> None:
        self._known: dict[Any, Layout] = {}

    def of(self, name: str, tensor: Any) -> tuple[Tensor, Layout]:
        """The elements that this rank holds, and where they lie. Like tensors share one layout."""
        if not isinstance(tensor, Tensor):
            raise DataProtoError(
                f"{name!r} is a {type(tensor).__name__}, but weights are tensors. Leave it out."
            )
        if is_plain := (local := local_of(tensor)) is tensor:
            key: Any = tensor.shape
        else:
            spec = tensor._spec  # type: ignore[attr-defined]
            key = spec.shape, local.shape, spec.placements, spec.mesh
        if local.is_meta or local.layout is not torch.strided:
            raise DataProtoError(
                f"{name!r} is {'on the meta device' if local.is_meta else 'not dense'}. Weights "
                "are read from, and loaded into, dense tensors that have memory."
            )
        if local.is_quantized or (type(local) not in PLAIN and _is_encoded(local)):
            raise DataProtoError(
                f"{name!r} is a quantized {type(local).__name__}, but weights are read from, and "
                "loaded into, plain tensors. Return its dequantize(). To load one, read "
                "weights[name] and quantize that."
            )
        if (layout := self._known.get(key)) is None:
            layout = Layout(tuple(key), whole(key)) if is_plain else _layout_of(name, tensor)
            self._known[key] = layout
        return local, layout


def local_of(tensor: Tensor) -> Tensor:
    """This rank's shard of a `DTensor`. Any other tensor is itself."""
    return getattr(tensor, "_local_tensor", tensor)


def is_same_view(a: Tensor, b: Tensor) -> bool:
    """For tensors of one shape and address. A subclass's address says nothing of its values."""
    facts = [(t.dtype, t.device, t.stride(), t.is_conj(), t.is_neg()) for t in (a, b)]
    return type(a) in PLAIN and type(b) in PLAIN and facts[0] == facts[1]


def whole(shape: Shape) -> Box:
    return tuple(map(range, shape))


def shape_of(box: Box) -> Shape:
    return tuple(map(len, box))


def volume(box: Box) -> int:
    return math.prod(map(len, box))


def overlap(held: Box, wanted: Box) -> tuple[Slices, Slices] | None:
    """The elements that both boxes have, as an index into each. Only `wanted` may have steps."""
    in_held, in_wanted = [], []
    for have, want in zip(held, wanted):
        first = len(range(want.start, have.start, want.step))
        common = want[first : len(range(want.start, have.stop, want.step))]
        if not common:
            return None
        in_held.append(slice(common[0] - have.start, common[-1] + 1 - have.start, want.step))
        in_wanted.append(slice(first, first + len(common)))
    return tuple(in_held), tuple(in_wanted)


def slabs(local: Tensor, box: Box, most_bytes: int) -> Iterator[tuple[Tensor, Box]]:
    """A tensor as views of at most `most_bytes`, each with its own box."""
    if local.nbytes <= most_bytes:
        yield local, box
        return
    dim = next(dim for dim, positions in enumerate(box) if len(positions) > 1)
    step = max(most_bytes * len(box[dim]) // local.nbytes, 1)
    for number, slab in enumerate(local.split(step, dim)):
        positions = box[dim][number * step : (number + 1) * step]
        yield from slabs(slab, (*box[:dim], positions, *box[dim + 1 :]), most_bytes)


def box_of(shape: Shape, placements: Any, mesh_shape: Shape, coordinate: Sequence[int]) -> Box:
    """The elements of a `DTensor` that the rank at `coordinate` holds.

    Each placement cuts what the earlier ones left, as `torch.chunk` does. FSDP2 cuts the shards of
    tensor parallelism, and marks that with a `split_factor`, so such a placement comes last. For
    uneven shards, torch's `compute_local_shape_and_global_offset` disagrees with FSDP2 here.
    """
    box, cuts = list(whole(shape)), list(zip(placements, mesh_shape, coordinate))
    for placement, parts, part in sorted(cuts, key=lambda cut: _split_factor(cut[0]) > 1):
        if not placement.is_replicate():
            size = math.ceil(len(box[placement.dim]) / parts)
            box[placement.dim] = box[placement.dim][part * size : (part + 1) * size]
    return tuple(box)


def _split_factor(placement: Any) -> int:
    return getattr(placement, "split_factor", 1)


def _is_encoded(tensor: Any) -> bool:
    """Whether a subclass keeps its values in tensors of another form, as torchao's do."""
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    inner = [getattr(tensor, name) for name in names]
    return bool(inner) and (tensor.dtype, tensor.shape) not in [(t.dtype, t.shape) for t in inner]


def _layout_of(name: str, tensor: Any) -> Layout:
    shape, mesh, placements = tuple(tensor.shape), tensor.device_mesh, tensor.placements
    if any(placement.is_partial() for placement in placements):
        raise DataProtoError(
            f"{name!r} has the placements {placements}, and a Partial is only a term of its value. "
            "Redistribute it to Shard or Replicate first."
        )
    if (coordinate := mesh.get_coordinate()) is None:
        return Layout(shape, (range(0),), is_replica=True)
    if not _is_one_box(placements, mesh.shape):
        raise DataProtoError(
            f"{name!r} has the placements {placements}, which give a rank scattered elements. "
            "Redistribute it to Shard or Replicate first."
        )
    box = box_of(shape, placements, mesh.shape, coordinate)
    found, sizes = tuple(tensor._local_tensor.shape), shape_of(box)
    if found != sizes and (math.prod(found) or math.prod(sizes)):
        raise DataProtoError(
            f"{name!r} has a local shard of shape {found}, but {shape} with {placements} gives "
            f"this rank {sizes}. Cut shards as torch.chunk does, and if they are uneven, "
            "give DTensor.from_local the whole tensor's shape and stride."
        )
    return Layout(
        shape,
        box,
        is_replica=any(at and each.is_replicate() for at, each in zip(coordinate, placements)),
        may_repeat=mesh.size() < torch.distributed.get_world_size(),
    )


def _is_one_box(placements: Any, mesh_shape: Shape) -> bool:
    """Whether each rank's elements are contiguous in every dimension.

    A strided placement scatters them, unless it only says that FSDP2 cuts the shards of the tensor
    parallelism that follows it. Its `split_factor` is then the number of those shards.
    """
    for number, placement in enumerate(placements):
        if (stride := _split_factor(placement)) > 1:
            later = zip(placements[number + 1 :], mesh_shape[number + 1 :])
            cuts = [size for each, size in later if getattr(each, "dim", None) == placement.dim]
            if stride != math.prod(cuts):
                return False
    return True
