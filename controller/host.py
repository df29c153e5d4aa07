"""What runs in a worker's process: build the workers, and answer calls. No Ray here."""

import asyncio
import contextlib
import inspect
import threading
import traceback
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor

from controller import heads
from controller.messages import Assignment, Failure, Place, Reply, Request, Role
from controller.packet import Packed, detached, pack, unpack
from controller.pieces import pack_rows, read_rows, row_mask_of, set_row_mask, unshare_objects
from controller.sources import is_batch
from controller.worker import Worker
from dataproto import DataProto, DataProtoError, columns

# Body, then head. Ray stores them in this order, so a head that arrives vouches for its body.
Answer = tuple[Packed, Packed]


class Host:
    """`resolve` turns an argument that refers to a value, as Ray's do, into that value."""

    def __init__(self, resolve: Callable[[Any], Any] = lambda value: value) -> None:
        self.workers: dict[str, Worker] = {}
        self._resolve = resolve
        self._last_failed = -1
        self._loop: asyncio.AbstractEventLoop | None = None

    def build(self, roles: Mapping[str, Role]) -> Answer:
        """Each role's `args` is its packed arguments. The body of the answer is the meshes."""
        try:
            for name, role in roles.items():
                args, kwargs = unpack(role.args)
                kwargs = {key: self._resolve(value) for key, value in kwargs.items()}
                self.workers[name] = role.cls(*map(self._resolve, args), **kwargs)
        except Exception as error:
            return _failed(error)
        return pack({name: w._meshes for name, w in self.workers.items()}), pack(Reply("dict"))

    def serve(self, number: int, oldest_open: int, *message: Packed) -> Answer:
        """Answer call `number`. The driver has seen the end of all before `oldest_open`."""
        call = _Call()
        try:
            result = self._begin(call, oldest_open, message)
            return call.answer(self._await(result) if inspect.isawaitable(result) else result)
        except Exception as error:
            self._last_failed = number
            return _failed(error, wrote=bool(call.written()))

    async def serve_async(self, number: int, oldest_open: int, *message: Packed) -> Answer:
        call = _Call()
        try:
            result = self._begin(call, oldest_open, message)
            body, head = call.answer(await result if inspect.isawaitable(result) else result)
            # The next call may change the worker's memory before Ray has stored this answer.
            return detached(body), head
        except Exception as error:
            self._last_failed = number
            return _failed(error, wrote=bool(call.written()))

    def close(self) -> None:
        self.workers.clear()
        if self._loop is not None:
            self._loop.call_soon_threadsafe(self._loop.stop)

    def _begin(self, call: "_Call", oldest_open: int, message: tuple[Packed, ...]) -> Any:
        if self._last_failed >= oldest_open and dist.is_initialized() and dist.get_world_size() > 1:
            raise RuntimeError(
                "This call was sent before an earlier one failed on this rank. It was not run, as "
                "its collectives could have been paired with the other ranks' earlier ones."
            )
        arguments = call.read(*message)
        args = [self._resolve(v) for place, v in arguments.items() if isinstance(place, int)]
        kwargs = {k: self._resolve(v) for k, v in arguments.items() if isinstance(k, str)}
        worker, method = self.workers[call.request.role], call.request.method
        if callable(method):
            return method(worker, *args, **kwargs)
        return getattr(worker, method)(*args, **kwargs)

    def _await(self, result: Awaitable[Any]) -> Any:
        # One loop for the worker's life, in a thread, since the caller may be in a loop of its own.
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=self._loop.run_forever, daemon=True).start()

        async def wait() -> Any:
            try:
                return await result, None
            except SystemExit as exit_:  # It would stop the loop, and leave the caller waiting.
                return None, exit_

        value, exit_ = asyncio.run_coroutine_threadsafe(wait(), self._loop).result()
        if exit_ is not None:
            raise exit_
        return value


class Arrived:
    """What a method with `materialize_futures=False` gets in place of a future."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def get(self, timeout: float | None = None) -> Any:
        return self._value


class _Call:
    def __init__(self) -> None:
        self._borrowed: list[tuple[columns.Key, Tensor, int]] = []

    def read(self, request: Packed, assignment: Packed, *pieces: Packed) -> dict[Place, Any]:
        self.request: Request = unpack(request, borrow=True)
        self._assignment: Assignment = unpack(assignment)
        self._heads = heads.Incoming(self.request.common)
        arguments = {}
        for place in self.request.places:
            if place in self._assignment.values:
                value = unpack(pieces[self._assignment.values[place]])
            else:
                value = self._batch(place, pieces)
            arguments[place] = Arrived(value) if place in self.request.as_futures else value
        return arguments

    def written(self) -> list[columns.Key]:
        return [key for key, tensor, version in self._borrowed if tensor._version != version]

    def answer(self, result: Any) -> Answer:
        if written := self.written():
            raise DataProtoError(
                f"The method is registered with copy=False, but changed {written} in place. "
                "Clone what it changes, or drop copy=False."
            )
        if not self._assignment.is_collected:
            return pack(None), pack(Reply("NoneType"))
        if not is_batch(result):
            return _serialized(pack, result), pack(Reply(type(result).__name__))
        is_bare = not isinstance(result, DataProto)
        batch = DataProto.from_tensordict(result) if is_bare else result
        length, template = batch._length(), None
        rows = _serialized(pack_rows, batch)
        if self.request.wants_template:
            template = pack_rows(batch._take(slice(0, 0, 1)))
        head = _serialized(self._heads.send, batch)
        shape = length, batch._has_columns(), is_bare, row_mask_of(batch)
        reply = Reply(type(result).__name__, head, *shape, template)
        return rows, pack(reply)

    def _batch(self, place: Place, pieces: tuple[Packed, ...]) -> Any:
        (reads, mask), (sent, is_bare) = self._assignment.batches[place], self.request.heads[place]
        batch, head = read_rows(reads, pieces, self.request.borrow), self._heads.receive(sent)
        batch.meta_info, batch._metrics = head.meta_info, head.metrics
        set_row_mask(batch, mask)
        if not self.request.borrow:
            unshare_objects(batch)
        else:
            for array in batch.non_tensor_batch.values():
                array.flags.writeable = False
            # torch cannot refuse a write, but it counts them, through any view.
            self._borrowed += [(key, t, t._version) for key, t in columns.leaves(batch.batch)]
        return batch.to_tensordict() if is_bare else batch


def _serialized(serialize: Callable[[Any], Any], result: Any) -> Any:
    try:
        return serialize(result)
    except DataProtoError:
        raise
    except Exception as error:
        raise DataProtoError(f"The result cannot be pickled to send it back: {error}") from error


def _failed(error: Exception, wrote: bool = False) -> Answer:
    packed = None
    with contextlib.suppress(Exception):  # The traceback still tells what it was.
        packed = pack(error, self_contained=True)
    summary = f"{type(error).__name__}: {error}"
    failure = Failure(summary, "".join(traceback.format_exception(error)), packed, False, wrote)
    return b"", pack(failure)
