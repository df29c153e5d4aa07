"""Operations on a batch, in one process."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import verl
from PIL import Image

import dataproto
from benchmarks.measuring import columns, race, show, target


def operations(cls: Any, tensors: dict[str, Any], arrays: dict[str, Any]) -> dict[str, Callable]:
    data = cls.from_dict(dict(tensors), dict(arrays), {"temperature": 1.0})
    parts, rows = data.chunk(4), len(data)
    shuffled = torch.randperm(rows, generator=torch.Generator().manual_seed(0))
    # One new column, and one that both have and that must be compared.
    other = cls.from_dict(
        {"new": tensors["values"], "values": tensors["values"].clone()}, dict(arrays)
    )
    return {
        "chunk": lambda: data.chunk(4)[-1],
        "concat": lambda: cls.concat(parts),
        "one row": lambda: data[3],
        "slice": lambda: data[2 : rows // 2],
        "index": lambda: data[shuffled],
        "repeat": lambda: data.repeat(2),
        "union": lambda: data.select(list(tensors)).union(other),
    }


def run() -> None:
    for size, rows, width in (("small", 16, 256), ("large", 1024, 4096)):
        images = np.fromiter((Image.new("RGB", (64, 64), n) for n in range(rows)), dtype=object)
        texts = np.array([f"prompt {n} " * 20 for n in range(rows)], dtype=object)
        tensors = columns(rows, width)
        for label, arrays in (
            ("", {}),
            (" with text and images", {"text": texts, "image": images}),
        ):
            theirs, ours = (operations(m.DataProto, tensors, arrays) for m in (verl, dataproto))
            for name in ours:
                a, b = theirs[name](), ours[name]()
                if (
                    not (a.batch == b.batch).all()
                    or a.non_tensor_batch.keys() != b.non_tensor_batch.keys()
                ):
                    raise AssertionError(f"{name} gives other data than verl's")
                is_slow = size == "large" and name in ("concat", "index", "repeat", "union")
                contenders = {"verl": theirs[name], "dataproto": ours[name]}
                times = race(contenders, *((25, 1) if is_slow else (41, 20)))
                show(job := f"{name}, {size}{label}", times)
                target(f"{job}, speed over verl", times["verl"] / times["dataproto"], least=1)
