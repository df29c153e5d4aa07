"""The driver's end of a call: arguments into messages, and replies into results."""

import functools
import pickle
from collections.abc import Mapping, Sequence, Set
from typing import Any

from controller.errors import ResultError
from controller.transport import sums
from controller.transport.batch import StoredBatch
from controller.transport.blocks import Block, pack_block
from controller.transport.fields import DriverFields, SentFields
from controller.transport.messages import (
    ArgumentAt,
    ArgumentKey,
    BatchAt,
    Failure,
    ListAt,
    Message,
    Reply,
    Request,
    WeightsMessage,
)
from controller.transport.packet import pack
from controller.transport.reads import ReadPlanner
from controller.transport.store import Node, Store, StoredObject, unpickling
from controller.transport.values import StoredShards, StoredValue, ValueHeader, ValueList
from controller.transport.weights.writer import Manifest, chunk_bytes_for
from dataproto.transit import ATOMS, Schema

_unpickled_schema = functools.lru_cache(64)(pickle.loads)


class Outbox:
    """Serializes all of a call before any of it is sent, so that no call is half made."""

    def __init__(self, store: Store) -> None:
        self._store, self._fields = store, DriverFields()

    def messages(
        self,
        tasks: Sequence[Mapping[ArgumentKey, Any]],
        nodes: Sequence[Set[Node]],
        returns_weights: bool,
        **request: Any,
    ) -> list[Message]:
        """A message for each task's arguments, which will be read on one of the task's `nodes`.

        `request` has the fields of a `Request` that the tasks do not give.
        """
        writer = _MessageWriter(self._store, self._fields)
        own = [writer.assign(number, *task) for number, task in enumerate(zip(tasks, nodes))]
        shared = self._fields.shared if any(self._fields.shared) else None
        whole = Request(
            chunk_bytes=chunk_bytes_for(self._store.capacity) if returns_weights else None,
            tasks=len(tasks),
            summed_keys=sums.wanted,
            batches=writer.batches,
            shared=shared,
            **request,
        )
        is_plain = not writer.batches and whole.info is None and isinstance(whole.method, str)
        first = self._store.put(pack(tuple(whole), is_plain=is_plain))
        kind = WeightsMessage if returns_weights else list
        return [kind([first, *each]) for each in own]

    def result(self, reply: Reply, body: StoredObject) -> StoredBatch | StoredValue:
        header = reply.result
        assert not isinstance(header, Failure)
        if isinstance(header, Manifest):
            return StoredShards(body, ValueHeader("Weights"), manifest=header)
        if header.has_sharded_tensor:
            raise ResultError(
                f"{body.method} returned a sharded tensor, of which only one rank's shard would "
                "arrive. For a whole model, register the method with Dispatch.WEIGHTS. For just "
                "the shard, return its to_local().",
                [] if body.rank is None else [body.rank],
                body.method,
            )
        if isinstance(header, ValueHeader):
            return StoredValue(body, header)
        with unpickling([body]):
            fields = self._fields.receive(header.fields)
        block = Block(header.length, header.sizes, stored=body, sums=header.sums)
        held_in = [block] if header.sizes else []
        schema = _unpickled_schema(header.schema)
        return StoredBatch.in_blocks(schema, header.length, held_in, fields, header.row_mask)


class _MessageWriter:
    """Writes each task's part of its message. A value that tasks share is serialized once."""

    def __init__(self, store: Store, fields: DriverFields) -> None:
        self.batches: list[tuple[Schema, SentFields]] = []
        self._store, self._fields = store, fields
        self._batch_numbers: dict[tuple[int, int], int] = {}
        self._values: dict[int, StoredObject] = {}

    def assign(
        self, number: int, arguments: Mapping[ArgumentKey, Any], nodes: Set[Node]
    ) -> Message:
        planner = ReadPlanner(self._store, nodes)
        sources = {key: self._argument(value, planner) for key, value in arguments.items()}
        handles = [
            each.handle if isinstance(each, StoredObject) else self._store.put(pack_block(each)[0])
            for each in planner.objects
        ]
        return [pickle.dumps((number, sources), protocol=5), *handles]

    def _argument(self, value: Any, planner: ReadPlanner) -> ArgumentAt:
        if isinstance(value, StoredBatch):
            reads = [planner.read(each) for each in value.locations if each.segments]
            return BatchAt(self._number_of(value), value.length, reads, value.row_mask)
        if isinstance(value, ValueList):
            return ListAt(value.sequence, [self._argument(item, planner) for item in value.items])
        if id(value) not in self._values:
            self._values[id(value)] = self._stored(value)
        return planner.add(self._values[id(value)])

    def _number_of(self, batch: StoredBatch) -> int:
        key = id(batch.schema), id(batch.fields)  # The shards of one batch share both.
        if key not in self._batch_numbers:
            self._batch_numbers[key] = len(self.batches)
            self.batches.append((batch.schema, self._fields.send(batch.fields)))
        return self._batch_numbers[key]

    def _stored(self, value: Any) -> StoredObject:
        if not isinstance(value, StoredValue):
            return StoredObject.put(self._store, pack(value, is_plain=type(value) in ATOMS))
        value.check()
        if value.stored.store is self._store:
            return value.stored
        return StoredObject.put(self._store, value.stored.get())
