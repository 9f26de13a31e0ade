"""HTTP with a deadline, bounded retries, and an API key that goes to the given address and nowhere else."""

import json
import os
import re
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar
from urllib.parse import urlsplit

import requests
import tenacity
import urllib3

from parity_lib.common.errors import ParityError
from parity_lib.common.privacy import foreign

KEY_VARIABLE = "PARITY_API_KEY"
LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|::1")
MOST_BYTES = 2**28
FIRST_WAIT, LONGEST_WAIT = 0.5, 30.0

Answer = TypeVar("Answer")


class ServerError(ParityError):
    """A request got no answer that can be used."""


class RefusedError(ServerError):
    """The server is there, and will not take this request."""


class MissingError(RefusedError):
    """It has no such endpoint."""


class FailedError(RefusedError):
    """It answered 500, as some do for a field that they lack."""


class _BusyError(Exception):
    def __init__(self, reason: str, words: Any = None, status: int | None = None, wait: str = "") -> None:
        super().__init__(reason)
        self.words, self.status = words, status
        self.wait = float(wait) if wait.isdecimal() else 0.0


class Client:
    def __init__(self, url: str, timeout: float, retries: int) -> None:
        self.root = re.sub(r"(/v1(/(chat/)?completions)?)?/*$", "", url)
        self.is_local = LOOPBACK.fullmatch(urlsplit(self.root).hostname or "") is not None
        self.timeout, self.retries = timeout, retries
        self.key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self.key.isascii() and self.key.isprintable()):
            raise ParityError(f"{KEY_VARIABLE} holds a character that no HTTP header can carry")
        self.retried = False
        self.overlapped: list[bool] = []
        """For each request that was sent with others: whether it and another were in flight at once, and answered."""

    def json(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """GET, or with a body, POST."""
        return self._parse(path, self.text(path, body))

    def text(self, path: str, body: dict[str, Any] | None = None) -> str:
        return self._persist(path, body, _joined)

    def together(self, path: str, bodies: Sequence[dict[str, Any]], late: Collection[int] = ()) -> list[Any]:
        """POST these at once, and the `late` ones when the first has ended.

        A request that had to be sent again may have run alone, so it overlaps nothing.
        """
        if len(bodies) == 1:
            return [self.json(path, bodies[0])]
        ready, flights = threading.Barrier(len(bodies)), dict[int, tuple[float, float]]()
        one_ended = threading.Event()

        def post(row: int) -> Any:
            starts: list[float] = []
            ready.wait()
            if row in late and len(late) < len(bodies):
                one_ended.wait()
            try:
                text = self._persist(path, bodies[row], _joined, lambda _: starts.append(time.perf_counter()))
            finally:
                one_ended.set()
            if len(starts) == 1:
                flights[row] = (starts[0], time.perf_counter())
            return self._parse(path, text)

        with ThreadPoolExecutor(len(bodies)) as pool:
            found = list(pool.map(post, range(len(bodies))))
        self.overlapped += [_overlaps(row, flights) for row in range(len(bodies))]
        return found

    def optional(self, path: str, body: dict[str, Any] | None = None, strict: bool = False) -> dict[str, Any]:
        """The object that an endpoint gives, or an empty one if the server lacks it or, unless `strict`, refuses."""
        try:
            found = self.json(path, body)
        except MissingError if strict else RefusedError:  # noqa: B030
            return {}
        return found if isinstance(found, dict) else {}

    def events(self, path: str, body: dict[str, Any]) -> list[tuple[float, str]]:
        """The data of each server-sent event or line of JSON, with the seconds from the request to its arrival."""
        sent = [0.0]

        def read(chunks: Iterator[bytes]) -> list[tuple[float, str]]:
            found, pending = [], b""
            for chunk in chunks:
                seconds, (*lines, pending) = time.perf_counter() - sent[0], (pending + chunk).split(b"\n")
                data = (line.removeprefix(b"data:") for line in lines if line.startswith((b"data:", b"{")))
                found += [(seconds, each.decode(errors="replace")) for each in data]
            return found

        return self._persist(path, body, read, lambda _: sent.__setitem__(0, time.perf_counter()))

    def quote(self, text: Any) -> str:
        """The server's own words, marked as being for the terminal alone."""
        return foreign(str(text).replace(self.key, "[secret]") if self.key else text) or foreign("(nothing)")

    def _parse(self, path: str, text: str) -> Any:
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise RefusedError(f"the server's reply to {path} is not JSON: {self.quote(text)}") from None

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
            kind = FailedError if error.status == 500 else ServerError
            words = "" if error.words is None else f": {self.quote(error.words)}"
            raise kind(f"the server {error} at {path}{tries}{words}") from None

    @contextmanager
    def _open(self, path: str, body: dict[str, Any] | None) -> Iterator[Iterator[bytes]]:
        deadline = time.monotonic() + self.timeout
        try:
            with requests.Session() as session:
                session.trust_env = not self.is_local
                options: dict[str, Any] = {"timeout": self.timeout, "stream": True, "allow_redirects": False}
                method = "GET" if body is None else "POST"
                with session.request(method, self.root + path, json=body, auth=self._sign, **options) as response:
                    if response.status_code != 200:
                        self._complain(path, response, b"".join(_chunks(response, deadline)))
                    yield _chunks(response, deadline)
        except (requests.Timeout, urllib3.exceptions.ReadTimeoutError, TimeoutError):
            raise _BusyError(f"did not finish in the {self.timeout:g} s of request_timeout") from None
        except requests.exceptions.SSLError as error:
            raise ServerError(f"the server's TLS could not be verified: {self.quote(_cause(error))}") from None
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            raise _BusyError("could not be reached", _cause(error)) from None

    def _sign(self, request: Any) -> Any:
        """Given even without a key, so that requests adds no login from a .netrc."""
        if self.key:
            request.headers["Authorization"] = f"Bearer {self.key}"
        return request

    def _complain(self, path: str, response: requests.Response, content: bytes) -> None:
        status, words = response.status_code, _message(content)
        if status in (408, 429) or (status >= 500 and status != 501):
            raise _BusyError(f"answered {status}", words, status, response.headers.get("Retry-After", ""))
        if status in (401, 403):
            advice = f"it refused the key in {KEY_VARIABLE}" if self.key else f"put its API key in {KEY_VARIABLE}"
            raise RefusedError(f"the server answered {status} at {path}; {advice}")
        if response.is_redirect:
            raise RefusedError(f"the server redirects {path}, and parity follows no redirect; give the final URL")
        kind = MissingError if status in (404, 405, 501) else RefusedError
        raise kind(f"the server answered {status} at {path}: {self.quote(words)}")


def _joined(chunks: Iterator[bytes]) -> str:
    return b"".join(chunks).decode(errors="replace")


def _overlaps(row: int, flights: dict[int, tuple[float, float]]) -> bool:
    if row not in flights:
        return False
    sent, answered = flights[row]
    return any(start < answered and sent < end for other, (start, end) in flights.items() if other != row)


def _wait(state: tenacity.RetryCallState) -> float:
    asked = getattr(state.outcome and state.outcome.exception(), "wait", 0.0)
    return min(max(FIRST_WAIT * 2 ** (state.attempt_number - 1), asked), LONGEST_WAIT)


def _chunks(response: requests.Response, deadline: float) -> Iterator[bytes]:
    """As they arrive. The deadline is for the whole reply: a server may send keep-alives for ever."""
    total = 0
    while chunk := response.raw.read1(2**16, decode_content=True):
        if (total := total + len(chunk)) > MOST_BYTES:
            raise ServerError(f"a reply of the server is over the limit of {MOST_BYTES >> 20} MiB")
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
