"""HTTP with a deadline, bounded retries, and an API key that goes to the given address and nowhere else."""

import json
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from urllib.parse import urlsplit

import requests
import tenacity
import urllib3

from parity_lib.errors import ParityError
from parity_lib.privacy import scrub

KEY_VARIABLE = "PARITY_API_KEY"
LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|::1")
MOST_BYTES = 2**28
FIRST_WAIT, LONGEST_WAIT = 0.5, 30.0
SHOWN_CHARACTERS = 200

Answer = TypeVar("Answer")


class RefusedError(ParityError):
    """The server is there, and will not take this request."""


class MissingError(RefusedError):
    """It has no such endpoint."""


class _BusyError(Exception):
    def __init__(self, reason: str, status: int | None = None, wait: str = "") -> None:
        super().__init__(reason)
        self.status = status
        self.wait = float(wait) if wait.isdecimal() else 0.0


class Client:
    def __init__(self, url: str, timeout: float, retries: int) -> None:
        self.root = re.sub(r"(/v1(/(chat/)?completions)?)?/*$", "", url)
        self.timeout, self.retries = timeout, retries
        self.key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self.key.isascii() and self.key.isprintable()):
            raise ParityError(f"{KEY_VARIABLE} holds a character that no HTTP header can carry")
        self.retried = False

    def json(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """GET, or with a body, POST."""
        text = self.text(path, body)
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise RefusedError(f"the server's reply to {path} is not JSON: {self.quote(text)}") from None

    def text(self, path: str, body: dict[str, Any] | None = None) -> str:
        return self._persist(path, body, lambda chunks: b"".join(chunks).decode(errors="replace"))

    def optional(self, path: str, body: dict[str, Any] | None = None, strict: bool = False) -> dict[str, Any]:
        """The object that an endpoint gives, or an empty one if the server lacks it or, unless `strict`, refuses."""
        try:
            found = self.json(path, body)
        except MissingError if strict else RefusedError:  # noqa: B030
            return {}
        return found if isinstance(found, dict) else {}

    def events(self, path: str, body: dict[str, Any]) -> list[tuple[float, str]]:
        """The data of each server-sent event, with the seconds from the request to its arrival."""
        sent = [0.0]

        def read(chunks: Iterator[bytes]) -> list[tuple[float, str]]:
            found, pending = [], b""
            for chunk in chunks:
                seconds, (*lines, pending) = time.perf_counter() - sent[0], (pending + chunk).split(b"\n")
                found += [(seconds, line[5:].decode(errors="replace")) for line in lines if line.startswith(b"data:")]
            return found

        return self._persist(path, body, read, lambda _: sent.__setitem__(0, time.perf_counter()))

    def quote(self, text: Any) -> str:
        """The server's own words, made fit for a message or a report."""
        words = scrub(" ".join((str(text).replace(self.key, "[secret]") if self.key else str(text)).split()))
        return words[:SHOWN_CHARACTERS] or "(nothing)"

    def _persist(
        self,
        path: str,
        body: dict[str, Any] | None,
        read: Callable[[Iterator[bytes]], Answer],
        before: Callable[[Any], None] = lambda _: None,
    ) -> Answer:
        attempts = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_BusyError),
            stop=tenacity.stop_after_attempt(1 + self.retries),
            wait=_wait,
            before=before,
            before_sleep=lambda _: setattr(self, "retried", True),
            reraise=True,
        )

        def attempt() -> Answer:
            with self._open(path, body) as chunks:
                return read(chunks)

        try:
            return attempts(attempt)
        except _BusyError as error:
            tries = f", {1 + self.retries} times running" if self.retries else ""
            kind = RefusedError if error.status == 500 else ParityError  # some answer a field that they lack with 500
            raise kind(f"the server {error} at {path}{tries}") from None

    @contextmanager
    def _open(self, path: str, body: dict[str, Any] | None) -> Iterator[Iterator[bytes]]:
        deadline = time.monotonic() + self.timeout
        try:
            with requests.Session() as session:
                session.trust_env = not LOOPBACK.fullmatch(urlsplit(self.root).hostname or "")
                options: dict[str, Any] = {"timeout": self.timeout, "stream": True, "allow_redirects": False}
                method = "GET" if body is None else "POST"
                with session.request(method, self.root + path, json=body, auth=self._sign, **options) as response:
                    if response.status_code != 200:
                        self._complain(path, response, b"".join(_chunks(response, deadline)))
                    yield _chunks(response, deadline)
        except (requests.Timeout, urllib3.exceptions.ReadTimeoutError, TimeoutError):
            raise _BusyError(f"did not finish in the {self.timeout:g} s of request_timeout") from None
        except requests.exceptions.SSLError as error:
            raise ParityError(f"the server's TLS could not be verified: {self.quote(_cause(error))}") from None
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            raise _BusyError(f"could not be reached ({self.quote(_cause(error))})") from None

    def _sign(self, request: Any) -> Any:
        """Given even without a key, so that requests adds no login from a .netrc."""
        if self.key:
            request.headers["Authorization"] = f"Bearer {self.key}"
        return request

    def _complain(self, path: str, response: requests.Response, content: bytes) -> None:
        status, words = response.status_code, self.quote(_message(content))
        if status in (408, 429) or (status >= 500 and status != 501):
            raise _BusyError(f"answered {status} ({words})", status, response.headers.get("Retry-After", ""))
        if status in (401, 403):
            advice = f"it refused the key in {KEY_VARIABLE}" if self.key else f"put its API key in {KEY_VARIABLE}"
            raise RefusedError(f"the server answered {status} at {path}; {advice}")
        if response.is_redirect:
            raise RefusedError(f"the server redirects {path}, and parity follows no redirect; give the final URL")
        kind = MissingError if status in (404, 405, 501) else RefusedError
        raise kind(f"the server answered {status} at {path}: {words}")


def _wait(state: tenacity.RetryCallState) -> float:
    asked = getattr(state.outcome and state.outcome.exception(), "wait", 0.0)
    return min(max(FIRST_WAIT * 2 ** (state.attempt_number - 1), asked), LONGEST_WAIT)


def _chunks(response: requests.Response, deadline: float) -> Iterator[bytes]:
    """As they arrive. The deadline is for the whole reply: a server may send keep-alives for ever."""
    total = 0
    while chunk := response.raw.read1(2**16, decode_content=True):
        if (total := total + len(chunk)) > MOST_BYTES:
            raise ParityError(f"a reply of the server is over the limit of {MOST_BYTES >> 20} MiB")
        if time.monotonic() > deadline:
            raise TimeoutError
        yield chunk


def _message(content: bytes) -> Any:
    try:
        found = json.loads(content)
    except (ValueError, RecursionError):
        return content.decode(errors="replace")
    for key in ("error", "message"):
        found = found.get(key, found) if isinstance(found, dict) else found
    return found


def _cause(error: BaseException) -> str:
    """The innermost reason. Those around it repeat the address."""
    while (inner := error.__cause__ or error.__context__) is not None:
        error = inner
    return getattr(error, "strerror", None) or type(error).__name__
