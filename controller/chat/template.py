"""Messages to tokens and tokens to text, by a tokenizer's chat template."""

import bisect
import contextlib
import functools
import itertools
import json
import re
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jinja2

from controller.chat.request import Json, RequestError, tool_call

# Neither reaches a model. They are digits so that no filter of a template changes them.
MARK = str(uuid.uuid4().int)  # finds a place in a rendering
BREAK = str(uuid.uuid4().int)  # No token spans it.

LONG_HISTORY = 32  # messages

USER = {"role": "user", "content": "?"}
MARKED_REPLY = {"role": "assistant", "content": MARK}


class Cut(NamedTuple):
    length: int  # in tokens
    text: str  # with neither `end` nor `stop`
    end: str = ""  # the spelling of the token that ended its turn
    stop: str | None = None

    @property
    def is_unfinished(self) -> bool:
        return not (self.end or self.stop)


class ControlTokens:
    """A tokenizer's special tokens, and the other added tokens that its template writes."""

    def __init__(self, tokenizer: Any, template: str) -> None:
        added = tokenizer.added_tokens_decoder
        self.special = {token for token, each in added.items() if each.special}
        self.spellings = {
            token: each.content
            for token, each in added.items()
            if each.special or (each.content.strip() and each.content in template)
        }
        # The lookahead also finds spellings that overlap.
        spellings = sorted(each for each in self.spellings.values() if len(each) > 1)
        choices = (
            f"{re.escape(first)}(?={'|'.join(re.escape(each[1:]) for each in group)})"
            for first, group in itertools.groupby(spellings, lambda each: each[0])
        )
        self.first_character = re.compile("|".join(choices) or "(?!)")

    def broken(self, value: Any) -> Any:
        """`value` with a `BREAK` inside each spelling, which is then encoded as ordinary text."""
        if isinstance(value, str):
            return self.first_character.sub(_add_break, value)
        if isinstance(value, list | tuple):
            return [self.broken(each) for each in value]
        if isinstance(value, Mapping):
            return {self.broken(key): self.broken(each) for key, each in value.items()}
        return value


_control_tokens = functools.lru_cache(maxsize=8)(ControlTokens)  # Some have thousands.


class Template:
    def __init__(self, tokenizer: Any, options: Mapping[str, Any]) -> None:
        source = options.get("chat_template") or tokenizer.chat_template
        if not source:
            raise RequestError("The tokenizer has no chat template. Give Chat a chat_template.")
        self.tokenizer, self.options = tokenizer, options
        self.control = _control_tokens(tokenizer, str(source))
        self._may_skip: dict[object, bool] = {}  # the middle of a long history, by kind of request

    def prompt(self, messages: list[Json], tools: list[Json]) -> list[int]:
        """The tokens of a fresh rendering."""
        if tools and self._render([USER], tools) == self._render([USER], []):
            raise RequestError(
                "The chat template ignores `tools`, so the model would never see them. Give Chat "
                "a chat_template that shows them, or describe them in a message."
            )
        text = self._render(self._adapted(messages), tools, asks_for_reply=True)
        first, _, rest = text.partition(BREAK)
        return self._encode(first) + self._encode_within(rest)

    def after_reply(self, messages: list[Json], at: int, tools: list[Json]) -> list[int] | None:
        """The tokens that follow the reply `messages[at]`, from the one that ends its turn.

        Earlier messages are never tokenized again, but they are rendered, since a template may
        count or consult them. The middle of a long history is skipped if that made no difference
        to the same kind of request, which is checked anew whenever the history has doubled.
        """
        earlier, reply, new = messages[:at], messages[at], messages[at + 1 :]
        opening = [*itertools.takewhile(lambda each: each["role"] != "assistant", earlier)]
        ids = [call["id"] for call in reply.get("tool_calls", ())]
        roles = ((each["role"], each.get("tool_call_id") in ids) for each in new)
        kind = at.bit_length(), bool(ids), *roles
        if self._may_skip.get(kind):
            text = self._text_after(opening, reply, new, tools)
        else:
            text = self._text_after(earlier, reply, new, tools)
            if at >= LONG_HISTORY and kind not in self._may_skip:
                self._may_skip[kind] = False
                with contextlib.suppress(RequestError):
                    self._may_skip[kind] = text == self._text_after(opening, reply, new, tools)
        return None if text is None else self._encode_within(text)

    def still_due(self, after: list[int], sampled: Sequence[int]) -> list[int]:
        """What `after_reply` gave, less the token that ends the turn if the model sampled that."""
        if sampled and sampled[-1] in self.control.spellings and sampled[-1] in after:
            at = after.index(sampled[-1])
            if not self.decode(after[:at]).strip():
                return after[at + 1 :]
        return after

    def cut(self, sampled: Sequence[int], limit: int, stops: list[str]) -> Cut:
        """Where a reply ends, whether or not the engine stopped there."""
        sampled = sampled[:limit]
        has_ended = bool(sampled) and self._ends_turn(sampled[-1], had_room=len(sampled) < limit)
        said = len(sampled) - has_ended

        def has_stop(length: int) -> bool:
            text = self.decode(sampled[:length])
            return any(stop in text for stop in stops)

        if stops and has_stop(said):
            length = bisect.bisect_left(range(said), True, key=has_stop)
            text = self.decode(sampled[:length])
            start, stop = min((text.index(stop), stop) for stop in stops if stop in text)
            return Cut(length, text[:start], stop=stop)
        return Cut(len(sampled), self.decode(sampled[:said]), end=self.decode(sampled[said:]))

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)

    def _text_after(
        self, earlier: list[Json], reply: Json, new: list[Json], tools: list[Json]
    ) -> str | None:
        """None if the template leaves no trace of where the reply ends.

        A template may write a reply otherwise than it was sampled, so the reply is not searched
        for. A stand-in that ends with `MARK` takes its place.
        """
        stand_in, rest_of_call = MARKED_REPLY, ""
        if calls := reply.get("tool_calls"):
            stand_in = _marked_calls(calls)
            ending = self._render(self._adapted([USER, stand_in]), tools).partition(MARK)[2]
            rest_of_call = self._without_closing(ending)
        text = self._render(self._adapted([*earlier, stand_in, *new]), tools, asks_for_reply=True)
        _, found, after = text.partition(MARK + rest_of_call)
        return after if found else None

    def _ends_turn(self, token: int, had_room: bool) -> bool:
        """An engine may stop at more special tokens than the tokenizer and its template name."""
        if token == self.tokenizer.eos_token_id or (had_room and token in self.control.special):
            return True
        return token in self.control.spellings and self.control.spellings[token] in self._closing

    def _render(self, messages: list[Json], tools: list[Json], asks_for_reply: bool = False) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=self.control.broken(tools) or None,
                add_generation_prompt=asks_for_reply,
                tokenize=False,
                **self.options,
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise RequestError(f"The chat template refused the messages: {error}") from error

    def _encode(self, text: str) -> list[int]:
        # A lone surrogate, which JSON can hold and a tokenizer cannot, becomes a question mark.
        text = text.encode(errors="replace").decode()
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _encode_within(self, text: str) -> list[int]:
        """SentencePiece adds a space at the start of a text, so a newline stands there instead."""
        tokens = []
        for piece in filter(None, text.split(BREAK)):
            both, count = self._encode("\n" + piece), len(self._newline)
            tokens += both[count:] if both[:count] == self._newline else self._encode(piece)
        return tokens

    def _adapted(self, messages: list[Json]) -> list[Json]:
        """Messages whose text stays text, and of which the template drops nothing."""
        adapted: list[Json] = []
        for message in self.control.broken(messages):
            if "tool_calls" in message and not self._shows_calls:
                message = _calls_as_text(message)
            adapted.append(message)
        has_system = any(each["role"] == "system" for each in adapted)
        return _without_system(adapted) if has_system and not self._shows_system else adapted

    def _without_closing(self, ending: str) -> str:
        """Some templates close a turn that has calls with another token than a plain one."""
        if ending.endswith(self._closing):
            return ending.removesuffix(self._closing)
        starts = [found.start() for found in self.control.first_character.finditer(ending)]
        return ending[: max(starts, default=None)]

    @functools.cached_property
    def _newline(self) -> list[int]:
        return self._encode("\n")

    @functools.cached_property
    def _closing(self) -> str:
        """What the template puts after a reply that has no calls."""
        return self._render([USER, MARKED_REPLY], []).partition(MARK)[2]

    @functools.cached_property
    def _shows_system(self) -> bool:
        return self._shows([{"role": "system", "content": MARK}, USER], [])

    @functools.cached_property
    def _shows_calls(self) -> bool:
        function = {"name": "f", "description": "", "parameters": {"properties": {}}}
        reply = _marked_calls([tool_call("0" * 9, "f", {})])
        return self._shows([USER, reply], [{"type": "function", "function": function}])

    def _shows(self, messages: list[Json], tools: list[Json]) -> bool:
        try:
            return MARK in self._render(messages, tools)
        except RequestError:
            return False


def _add_break(found: re.Match[str]) -> str:
    return found[0] + BREAK


def _marked_calls(calls: list[Json]) -> Json:
    last = tool_call(calls[-1]["id"], calls[-1]["function"]["name"], {"mark": MARK})
    return {"role": "assistant", "content": "", "tool_calls": [*calls[:-1], last]}


def _without_system(messages: list[Json]) -> list[Json]:
    """Each system message becomes the user's, and joins the user's messages beside it."""
    joined = []
    for is_users, run in itertools.groupby(messages, lambda m: m["role"] in ("system", "user")):
        same = list(run)
        if is_users and any(each["role"] == "system" for each in same):
            same = [{"role": "user", "content": "\n\n".join(each["content"] for each in same)}]
        joined += same
    return joined


def _calls_as_text(reply: Json) -> Json:
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in reply["tool_calls"])
    lines = [reply["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    return {"role": "assistant", "content": "\n".join(filter(None, lines))}
