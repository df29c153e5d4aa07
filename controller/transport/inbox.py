"""A worker's end of a call: a message into arguments, and the method's result into a reply."""

import functools
import pickle
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from controller.transport.blocks import pack_block, sums_of
from controller.transport.fields import SharedValues, WorkerFields
from controller.transport.messages import (
    ArgumentAt,
    ArgumentKey,
    BatchAt,
    BatchHeader,
    Header,
    ListAt,
    Request,
)
from controller.transport.packet import (
    Packed,
    Packet,
    borrowed,
    detached,
    noting_sharded_tensors,
    pack,
    pickling,
    size_of,
    unpack,
)
from controller.transport.reads import LastGathered, decoded, gathered
from controller.transport.values import ValueHeader
from controller.transport.weights.writer import Writer
from dataproto import DataProtoError, transit


class Arrived:
    """What a method with `materialize_futures=False` gets in place of a future."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def get(self, timeout: float | None = None) -> Any:
        return self._value


class Inbox:
    """One message. `failed_tries` is how often its piece has failed so far, if it is a queue's."""

    _invocation: transit.Invocation | None = None

    def __init__(
        self, message: Sequence[Packed], last: LastGathered, failed_tries: int = 0
    ) -> None:
        self.request = Request._make(unpack(message[0], borrow=True))
        self.rows = self.bytes = 0  # of what has been read
        self.chunk_bytes = 0  # of the weights that have been written
        self._task, self._sources = pickle.loads(message[1])  # type: ignore[arg-type]
        self._objects, self._last, self._failed_tries = message[2:], last, failed_tries
        self._borrowed: list[tuple[str, Tensor, int]] = []

    def __del__(self) -> None:
        if self._invocation is not None:  # A method that raised has no answer to close it.
            self._invocation.close()

    def arguments(self) -> dict[ArgumentKey, Any]:
        """Call this in the thread or task that runs the method, or that starts its task."""
        self._invocation = transit.Invocation(self.request.info, self._failed_tries)
        self._fields = WorkerFields(self.request.shared or SharedValues([], []))
        batches = (at for at in self._sources.values() if isinstance(at, BatchAt))
        self._last.keep_only(read for at in batches for read in at.reads)
        arguments = {name: self._read(at) for name, at in self._sources.items()}
        for name in arguments.keys() & self.request.as_futures:
            arguments[name] = Arrived(arguments[name])
        self._invocation.begin()
        return arguments

    def written(self) -> list[str]:
        """The borrowed columns and tensors that have been changed in place."""
        changed = [name for name, tensor, version in self._borrowed if tensor._version != version]
        if changed:
            self._last.keep_only([])
        return list(dict.fromkeys(changed))

    def chunks(self, result: Any) -> Iterator[Packed]:
        """Weights, for a backend that stores each chunk as it comes. `answer(None)` follows."""
        for chunk in self._writer.chunks(result):
            self.chunk_bytes += size_of(chunk)
            yield chunk
            if isinstance(chunk, Packet):  # Ray holds on to it, and the next needs its memory.
                chunk.buffers.clear()

    def answer(self, result: Any) -> tuple[Header, Packed]:
        """What the driver is told of the result, and its body."""
        assert self._invocation is not None, "the arguments have not been read"
        try:
            return self._answer(result, self._invocation)
        finally:
            self._invocation.close()

    def _answer(self, result: Any, invocation: transit.Invocation) -> tuple[Header, Packed]:
        if written := self.written():
            raise DataProtoError(
                f"The method is registered with copy=False, but changed {', '.join(written)} in "
                "place. Clone what it changes, or drop copy=False."
            )
        invocation.check_loss()
        if self.request.chunk_bytes:
            body: Packed = Packet(b"", [], [*map(detached, self.chunks(result))])
            return self._writer.manifest(), body
        if self.request.info is not None:
            result = transit.as_result(result)
        with pickling("The result"), noting_sharded_tensors() as sharded:
            if not transit.is_batch(result):
                body = pack(invocation.with_batches_completed(result))
                return ValueHeader.of(result, bool(sharded)), body
            schema, length, columns, fields, row_mask = transit.take_apart(result)
            body, sizes = pack_block(columns)
            keys = () if isinstance(body, bytes) else self.request.summed_keys
            sent, sums = (
                self._fields.send(invocation.completed(fields, result)),
                sums_of(schema, columns, keys),
            )
        pickled = pickle.dumps(schema)
        return BatchHeader(pickled, length, sent, row_mask, sizes, sums, bool(sharded)), body

    @functools.cached_property
    def _writer(self) -> Writer:
        assert self.request.chunk_bytes is not None
        return Writer(self.request.tasks > 1, self.request.chunk_bytes)

    def _read(self, at: ArgumentAt) -> Any:
        if isinstance(at, BatchAt):
            return self._batch(at)
        if isinstance(at, ListAt):
            return at.sequence(map(self._read, at.items))
        self.bytes += size_of(self._objects[at])
        if self.request.batches or not self.request.borrow:
            return unpack(self._objects[at])
        value, tensors = borrowed(self._objects[at])  # With no batch, copy=False means these.
        self._borrowed += [("an argument's tensor", each, each._version) for each in tensors]
        return value

    def _batch(self, at: BatchAt) -> Any:
        schema, sent = self.request.batches[at.number]
        borrow, info = self.request.borrow, self.request.info
        gather = self._last.gathered if borrow else gathered
        reads = [gather(read, self._objects) for read in at.reads]
        columns = decoded(schema, reads, borrow)
        if self.request.is_traced:
            self.rows = self.rows or at.length
            self.bytes += sum(transit.size_of(each) for read in reads for each in read.values())
        for column, values in columns.items():
            if not borrow:
                _unshare_objects(values)
            elif isinstance(values, np.ndarray):
                values.flags.writeable = False
            elif isinstance(values, Tensor):  # torch cannot refuse a write, but it counts them.
                name = f"column {transit.key_of(column)!r}"
                self._borrowed.append((name, values, values._version))
        info = info._replace(shard=self._task) if info is not None and columns else None
        fields = self._fields.receive(sent)
        return transit.put_together(
            schema, at.length, columns, fields, at.row_mask, info, self._invocation
        )


def _unshare_objects(column: Any) -> None:
    """Give each row its own objects, where the driver repeated a row or padded with it.

    Every sort of object is copied here, images too. Otherwise a change to one row would reach just
    those copies that are in the same shard.
    """
    if not isinstance(column, np.ndarray) or column.dtype != object:
        return
    if not set(map(type, column.flat)) <= transit.ATOMS:
        seen = set()
        for index, value in enumerate(column.flat):
            if id(value) in seen and type(value) not in transit.ATOMS:
                column[np.unravel_index(index, column.shape)] = unpack(pack(value))
            seen.add(id(value))
