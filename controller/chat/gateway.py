"""`Gateway`: one HTTP server, on a thread of its own, for the chats of all episodes."""

import asyncio
import concurrent.futures
import contextlib
import json
import secrets
import socket
import threading
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Self

from aiohttp import web

from controller.chat import apis
from controller.chat.chat import Chat
from controller.chat.request import Json, RequestError, shallow, too_deep
from controller.chat.service import Service, unknown_key
from dataproto import DataProtoError

MAX_BYTES = 32 << 20
BACKLOG = 4096  # The episodes of a batch all connect at once.


@dataclass(frozen=True)
class Endpoint:
    url: str
    key: str = field(repr=False)

    @property
    def env(self) -> dict[str, str]:
        return {
            "OPENAI_BASE_URL": self.url,
            "OPENAI_API_KEY": self.key,
            "ANTHROPIC_BASE_URL": self.url.removesuffix("/v1"),
            "ANTHROPIC_API_KEY": self.key,
        }


class Gateway:
    """An HTTP server that gives chats OpenAI's and Anthropic's APIs. One serves all episodes.

    It listens until `close()`, or the end of its `with` block.

    ```python
    async with gateway.serve(chat) as endpoint:
        answer = await agent(question, base_url=endpoint.url, api_key=endpoint.key)
    ```

    It speaks `/v1/chat/completions`, `/v1/responses` with `previous_response_id`, `/v1/messages`
    with `thread`, and `/v1/models`. A streamed reply is sent once it is finished.

    - `model`, `temperature`, `top_p` and `seed` are ignored. A limit on tokens can only lower the
      chat's. `tool_choice` and `response_format` are accepted, and not enforced.
    - `n` above 1, `logprobs`, images, hosted tools and a prefilled reply get a 400 that names them.
      So does nesting beyond 100. Too long a prompt gets `context_length_exceeded`.
    - A body above 32 MB gets a 413. A key that belongs to no open `serve` block gets a 401. If
      `generate` fails, the request gets a 500.
    - A request takes over an identical one whose connection closed before its reply was written.

    Args:
        host: The address to listen on. The traffic is not encrypted. With `"0.0.0.0"`, endpoints
            name this machine by its host name.
        port: With 0, any free port.
    """

    def __init__(self, host: str = "127.0.0.1", port: int = 0) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
        name = socket.gethostname() if host in ("", "0.0.0.0", "::") else host
        self._url = f"http://{f'[{name}]' if ':' in name else name}:{listener.getsockname()[1]}/v1"
        self._services: dict[str, Service] = {}  # by key
        self._openings: dict[str, Chat] = {}  # by the digest of a seed and a first request
        self._closed: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._thread = threading.Thread(
            target=asyncio.run, args=[self._listen(listener)], name="dataproto-gateway", daemon=True
        )
        self._thread.start()

    @contextlib.asynccontextmanager
    async def serve(self, chat: Chat) -> AsyncIterator[Endpoint]:
        """Serve `chat` for the length of an `async with` block, and give its endpoint.

        The endpoint has the `url`, which ends in `/v1`, a random `key`, and `env`, the variables
        that OpenAI's and Anthropic's clients read. Leaving the block cancels what is still being
        generated. If `generate` has failed, the block raises that, whatever the agent made of it.

        `generate` runs on the block's event loop. If that is blocked for a minute, the block fails.
        """
        if not isinstance(chat, Chat):
            raise DataProtoError(f"serve takes a Chat, not a {type(chat).__name__}.")
        if self._closed.done():
            raise DataProtoError("This gateway is closed. Serve chats inside its `with` block.")
        key = f"sk-{secrets.token_hex(24)}"
        service = self._services[key] = Service(chat, self._openings)
        try:
            yield Endpoint(self._url, key)
        except Exception:
            if service.failure is None:  # Else the agent's error is only its consequence.
                raise
        finally:
            del self._services[key]
            service.close()
            await service.wait_closed()
        if service.failure is not None:
            raise service.failure

    def close(self) -> None:
        """Stop the server and its thread. A block that is still serving a chat will raise."""
        if not self._closed.done():
            for service in [*self._services.values()]:
                service.fail(DataProtoError("The gateway was closed while it served this chat."))
                service.close()
            self._closed.set_result(None)
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # On the gateway's thread

    async def _listen(self, listener: socket.socket) -> None:
        app = web.Application(client_max_size=MAX_BYTES)
        app.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=BACKLOG).start()
        await asyncio.wrap_future(self._closed)
        await runner.cleanup()

    async def _handle(self, http: web.Request) -> web.Response:
        # Anthropic's client adds a /v1 of its own to endpoint.url.
        path = http.path.replace("/v1/v1/", "/v1/", 1)
        try:
            service = self._service_of(http)
            if (http.method, path) == ("GET", "/v1/models"):
                return web.json_response(apis.MODELS)
            if http.method != "POST" or path not in service.apis:
                served = ", ".join(f"POST {each}" for each in service.apis)
                message = f"{http.method} {path} is not served. Use {served} or GET /v1/models."
                raise RequestError(message, status=404)
            return await self._answer(http, service, service.apis[path])
        except RequestError as error:
            body = apis.APIS.get(path.removesuffix("/count_tokens"), apis.Api).error(error)
            return web.json_response(body, status=error.status, headers={"x-should-retry": "false"})

    async def _answer(self, http: web.Request, service: Service, api: apis.Api) -> web.Response:
        def is_connected() -> bool:
            return http.transport is not None and not http.transport.is_closing()

        body = await _read_json(http)
        answer = api.write(await service.reply(api.read(body), is_connected), body)
        if body.get("stream"):
            return web.Response(text=api.stream(answer, body), content_type="text/event-stream")
        return web.json_response(answer)

    def _service_of(self, http: web.Request) -> Service:
        bearer = http.headers.get("Authorization", "").partition(" ")[2]
        for key in (bearer, http.headers.get("x-api-key", "")):
            if service := self._services.get(key):
                return service
        raise unknown_key()


async def _read_json(http: web.Request) -> Json:
    too_large = RequestError(f"The body is above {MAX_BYTES >> 20} MB.", status=413)
    if (http.content_length or 0) > MAX_BYTES:
        raise too_large
    try:
        body = json.loads(await http.read())
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except RecursionError:
        raise too_deep("The body") from None
    except (ValueError, ConnectionError, web.RequestPayloadError) as error:
        raise RequestError(f"The body is not JSON: {error}") from None
    if not isinstance(body, dict):
        raise RequestError(f"The body must be a JSON object, not {body!r:.60}.")
    return shallow("The body", body)
