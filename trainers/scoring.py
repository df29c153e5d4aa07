"""How responses reach the reward's workers, and what becomes of one that cannot be scored."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch

from controller import DataProtoFuture, Dispatch, WorkerError, WorkerGroup
from dataproto import DataProto, DataProtoError
from trainers.config import Config
from workers import AsyncReward, Reward

_PIECES_A_WORKER = 4
_COLUMNS = ("prompt", "response", "row", "seed", "responses", "response_mask")
_FALLBACK = "fallback"  # marks a row's `reward_texts`, where each extra's key begins with reward/


def scored_rows(data: DataProto) -> torch.Tensor:
    """Which rows have the reward's own score, and not the fallback."""
    return torch.tensor([_FALLBACK not in texts for texts in data.non_tensor_batch["reward_texts"]])


class Scoring:
    """A piece costs about a millisecond, so a row is a piece only if it may have to fail alone."""

    def __init__(
        self,
        config: Config,
        function: Callable[..., Any],
        by: str | None,
        say: Callable[[str], None] = print,
    ) -> None:
        self.arguments = function, by, config.filter_key  # of the role
        self._config, self._reward, self._say = config, Reward(*self.arguments), say
        self._has_fallen_back = False
        self._is_async = inspect.iscoroutinefunction(inspect.unwrap(function))
        self._rows_fail_alone = bool(
            config.reward_timeout or config.reward_retries or config.reward_fallback is not None
        )
        # A `Reward` awaits one piece at a time, which is enough only if that is its whole share.
        has_many_pieces = self._rows_fail_alone or config.ahead or config.filter_groups
        self.role = AsyncReward if self._is_async and has_many_pieces else Reward
        self._slots = (config.ahead + 1) * config.batch_size if self.role is AsyncReward else 1

    def submit(self, group: WorkerGroup, responses: DataProtoFuture, rows: int) -> DataProtoFuture:
        """Score `responses`, of which there are `rows`."""
        config = self._config
        if self._rows_fail_alone:
            queue = Dispatch.queue(
                slots=self._slots,
                retries=config.reward_retries,
                timeout=config.reward_timeout,
                fallback=self._give_up,
            )
        elif self._is_async:  # A worker awaits all the rows of a piece at once.
            queue = Dispatch.queue(self._whole_groups(rows / config.workers), slots=self._slots)
        else:
            share = config.batch_size / config.workers
            queue = Dispatch.queue(self._whole_groups(share / _PIECES_A_WORKER))
        return group.score.options(dispatch_mode=queue, columns=_COLUMNS).submit(responses)

    def _whole_groups(self, rows: float) -> int:
        """A function in TRL's form gets a piece, and may compare the responses to a prompt."""
        size = self._config.responses_per_prompt
        return math.ceil(rows / size) * size

    def _give_up(self, piece: DataProto, error: WorkerError) -> DataProto:
        config, row = self._config, piece[0].non_tensor_batch
        if isinstance(error.__cause__, DataProtoError):  # It names the row already.
            reason = str(error.__cause__)
        else:
            what = "timed out" if isinstance(error, TimeoutError) else "lost its process"
            reason = (
                f"The reward function {what}, for the prompt {row['prompt'][:80]!r} and the "
                f"response {row['response'][:80]!r}."
            )
        if config.reward_fallback is None:
            raise DataProtoError(
                f"{reason} It had {config.reward_retries} retries. To give such a response a "
                "score and go on, set reward_fallback."
            ) from None
        if not self._has_fallen_back:
            self._has_fallen_back = True
            self._say(f"A response got reward_fallback; see the log's queue/fallbacks. {reason}")
        result = self._reward.fall_back(piece, config.reward_fallback, reason)
        for texts in result.non_tensor_batch["reward_texts"]:
            texts[_FALLBACK] = str(config.reward_fallback)
        return result
