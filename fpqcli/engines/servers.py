"""A client of the OpenAI-style servers of llama.cpp, vLLM and SGLang.

At a temperature of 1, each gives log-probabilities from before its sampler cuts any token off.
They differ in how they name tokens:

- llama.cpp has `logprobs.content`, with ids. It leaves out a token that ends inside a character.
- vLLM writes each token as "token_id:N" if asked to, and allows 20 log-probabilities by default.
- SGLang gives the ids that it wrote, and names the other candidates only by their text.
"""

import json
import os
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from http.client import HTTPException
from typing import Any, NamedTuple

from fpqcli.errors import FpqError

CANDIDATES = 20
_KEY, _TIMEOUT = "FPQ_SERVER_KEY", "FPQ_SERVER_TIMEOUT"
#: The seconds that a reply may take, and those to wait before each further try.
_USUAL_TIMEOUT, _PAUSES = 120.0, (0.5, 2.0, 5.0)
_MOST_BYTES, _QUOTED_CHARACTERS = 1 << 25, 200
#: These leave the model's distribution as it is, whatever the server's defaults are.
_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
_SAMPLING |= {"repeat_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
_IDS = {"return_tokens_as_token_ids": True, "return_token_ids": True}


class Continuation(NamedTuple):
    """What a server wrote after a prompt."""

    prompt: Sequence[int]
    ids: list[int]
    #: For each of those, the log-probabilities of the likeliest tokens in its place, by id.
    candidates: list[dict[int, float]]
    text: str


class _AbsentError(FpqError):
    """The server has nothing at that path."""


class Server:
    """Sends requests to one address, with no redirect and no proxy."""

    def __init__(self, url: str, model: str | None) -> None:
        self.model, self._key = model, os.environ.get(_KEY, "").strip()
        try:
            parts = urllib.parse.urlsplit(url if "://" in url else f"http://{url}")
            is_plain = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
            self._timeout = float(os.environ.get(_TIMEOUT) or _USUAL_TIMEOUT)
        except ValueError:
            raise FpqError(f"--server is no URL, or {_TIMEOUT} is no number of seconds.") from None
        if not is_plain or "@" in parts.netloc or parts.query or not url.isascii():
            problem = "--server must be a URL such as http://localhost:8000, with no user or query"
            raise FpqError(f"{problem}. Put a key in {_KEY}.")
        if not (self._key.isascii() and self._key.isprintable()) or not 0 < self._timeout < 1e6:
            raise FpqError(f"{_KEY} must be plain ASCII, and {_TIMEOUT} a number above zero.")
        path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/v1")
        self.url = f"{parts.scheme}://{parts.netloc}{path}"
        self._opener = urllib.request.OpenerDirector()
        self._opener.add_handler(urllib.request.HTTPHandler())
        self._opener.add_handler(urllib.request.HTTPSHandler())

    def choose_model(self) -> None:
        """Takes the name of the one model that it serves, unless a name was given."""
        try:
            listed = self._ask("/v1/models", None).get("data") if self.model is None else None
        except _AbsentError:
            return
        names = (
            [str(m.get("id")) for m in listed if isinstance(m, dict)]
            if isinstance(listed, list)
            else []
        )
        if len(names) > 1:
            raise self._error(
                f"it serves {self._quoted(', '.join(names))}. Choose one with --served-model."
            )
        self.model = names[0] if names else self.model

    def tokenize(self, text: str) -> list[int] | None:
        """The ids that it gives a text, or None if it will not say."""
        fields = {"content": text, "prompt": text, "add_special_tokens": False}
        try:
            ids = self._ask("/tokenize", fields, ()).get("tokens")
        except FpqError:
            return None
        return ids if isinstance(ids, list) and all(type(n) is int for n in ids) else None

    def complete(
        self, prompt: Sequence[int], count: int, seed: int, id_of: Callable[[str], int | None]
    ) -> Continuation:
        """Has it sample `count` tokens. `id_of` gives the one token with a text, if any."""
        fields = {"prompt": prompt, "max_tokens": count, "logprobs": CANDIDATES, "seed": seed}
        reply = self._ask("/v1/completions", fields | _SAMPLING | _IDS | {"ignore_eos": True})
        try:
            choice = reply["choices"][0]
            if "content" in choice["logprobs"]:
                ids, candidates = _of_llama_cpp(
                    choice["logprobs"]["content"], reply.get("usage") or {}
                )
            else:
                ids, candidates = _by_token_names(choice, id_of)
            pairs = [pair for own in candidates for pair in own.items()]
            if len(ids) != len(candidates) or any(type(n) is not int for n in (*ids, *dict(pairs))):
                raise ValueError
        except (LookupError, TypeError, ValueError, AttributeError):
            raise self._error(
                f"its reply lacks tokens' ids or log-probabilities: {self._quoted(reply)}"
            ) from None
        if not all(isinstance(x, int | float) and x <= 1e-3 for _, x in pairs):
            raise self._error(
                "it gives log-probabilities that are NaN or above zero, so it is broken."
            )
        best = [
            dict(sorted(own.items(), key=lambda pair: -pair[1])[:CANDIDATES]) for own in candidates
        ]
        return Continuation(prompt, ids[:count], best[:count], str(choice.get("text") or ""))

    def _ask(
        self, path: str, fields: Mapping[str, Any] | None, pauses: Sequence[float] = _PAUSES
    ) -> dict[str, Any]:
        named = {} if self.model is None else {"model": self.model}
        body = None if fields is None else json.dumps({**named, **fields}).encode()
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {self._key}"} if self._key else {}
        status, data = self._exchange(urllib.request.Request(self.url + path, body, headers))
        if pauses and (status in (0, 408, 429) or status >= 500):
            time.sleep(pauses[0])
            return self._ask(path, fields, pauses[1:])
        said = self._quoted(text := data.decode(errors="replace"))
        if status != 200:
            advice = {3: " fpq follows no redirect."}.get(
                status // 100, f" Set {_KEY}." * (status in (401, 403))
            )
            error = self._error(
                f"{path} gave {f'HTTP {status}' if status else 'no reply'} ({said}).{advice}"
            )
            raise _AbsentError(str(error)) if status in (404, 405, 501) else error
        try:
            return dict(json.loads(text).items())
        except (ValueError, AttributeError, RecursionError):
            raise self._error(f"{path} gave no JSON object ({said}).") from None

    def _exchange(self, request: urllib.request.Request) -> tuple[int, bytes]:
        """The status and the body, or 0 and the reason if the connection broke."""
        deadline, data = time.monotonic() + self._timeout, bytearray()
        try:
            with self._opener.open(request, timeout=self._timeout) as response:
                while piece := response.read1(1 << 16):
                    data += piece
                    if len(data) > _MOST_BYTES:
                        raise self._error(f"its reply has over {_MOST_BYTES:,} bytes.")
                    if time.monotonic() > deadline:
                        raise TimeoutError
                return response.status, bytes(data)
        except (OSError, HTTPException) as error:
            cause = error.reason if isinstance(error, urllib.error.URLError) else error
            if isinstance(cause, TimeoutError):
                raise self._error(
                    f"it gave no reply in {self._timeout:g} s. {_TIMEOUT} sets the wait."
                ) from None
            if cause is not error:
                raise self._error(f"cannot connect to it ({self._quoted(cause)}).") from None
            return 0, str(error).encode()

    def _quoted(self, said: object) -> str:
        """The start of what the server said, which may repeat the key."""
        text = str(said)
        for spelling in (self._key, json.dumps(self._key)[1:-1]) if self._key else ():
            text = text.replace(spelling, "...")
        return ascii(" ".join(text.split())[:_QUOTED_CHARACTERS])[1:-1] or "empty"

    def _error(self, problem: str) -> FpqError:
        return FpqError(f"{self.url}: {problem}")


def _of_llama_cpp(
    content: list[Any], usage: Mapping[str, Any]
) -> tuple[list[int], list[dict[int, float]]]:
    """If it left a token out, that came before the first character outside ASCII, or at the end."""
    if usage.get("completion_tokens", 0) > len(content):
        wide = (n for n, entry in enumerate(content) if max(entry["bytes"], default=0) > 127)
        content = content[: next(wide, None)]
    candidates = [{top["id"]: top["logprob"] for top in entry["top_logprobs"]} for entry in content]
    return [entry["id"] for entry in content], candidates


def _by_token_names(
    choice: Mapping[str, Any], id_of: Callable[[str], int | None]
) -> tuple[list[Any], list[dict[int, float]]]:
    def number(token: str) -> int | None:
        return int(token[9:]) if token.startswith("token_id:") else id_of(token)

    ids = choice.get("token_ids") or list(map(number, choice["logprobs"]["tokens"]))
    named = choice["logprobs"]["top_logprobs"]
    return ids, [
        {n: x for token, x in own.items() if (n := number(token)) is not None} for own in named
    ]
