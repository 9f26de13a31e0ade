"""Keep local paths and credentials out of what is published."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import TextIO

# Two or more components from the root, and not the tail of a URL, a relative path or a closing tag.
ABSOLUTE_PATH = re.compile(r"(?<![\w.:/<…+=-])(?:file://)?(?:/[\w.@+~-]+){2,}|(?<=[=:])(?:/[\w.@+~-]+){2,}")
HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{20,}")
URL_LOGIN = re.compile(r"(?<=://)[^/\s@]+@")
SERVER = re.compile(
    r"""(?<=candidate = ['"])(https?://)[^'"\s]+|(https?://)(?:localhost|127[\d.]+|\[::1\]):\d+""", re.I
)
"""A server's address may be private, and a local port changes from run to run."""
SECRET_NAME = re.compile(r"(?:^|_)(?:TOKEN|SECRET|PASSWORD|KEY|APIKEY)(?:_|$)", re.IGNORECASE)
SHORTEST_SECRET = 8
FOREIGN = re.compile(r":? ?⟦[^⟧]*⟧?")
LONGEST_FOREIGN = 2000


def foreign(text: object) -> str:
    """Mark words that are not parity's, such as an exception's or a server's. `scrub` takes them out whole.

    They may hold any secret, so they are for the terminal alone. The marks survive being quoted in other messages.
    """
    words = " ".join(str(text)[:LONGEST_FOREIGN].replace("⟧", "]").split())
    return f"⟦{words}⟧" if words else ""


def publishable(error: object) -> str:
    """For a failure that a run survives: print all of it to the terminal, and return the part that a report may hold."""
    if FOREIGN.search(str(error)):
        print(f"parity: {error}", file=terminal(), flush=True)
    return scrub(str(error))


def terminal() -> TextIO:
    """The standard error that this process was started with. In a Jupyter kernel that is no cell's output."""
    with suppress(OSError):
        return open(sys.stderr.fileno(), "w", errors="backslashreplace", closefd=False)  # noqa: PTH123, SIM115
    return sys.stderr


def public_name(name: str) -> str:
    """A hub name or a relative path as it is; of any other path, only the part that is not about this machine."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for a name that is no user's)
    if not path.is_absolute() and ".." not in path.parts:
        return name
    path = Path(os.path.normpath(path.absolute()))
    here = Path.cwd()
    if path.is_relative_to(here) and here != Path(here.root):
        return path.relative_to(here).as_posix()
    return f"…/{path.name}"


def scrub(text: str) -> str:
    """Take out foreign words, shorten the paths, and blank the environment's secrets."""
    text = FOREIGN.sub("", text)
    for name, value in os.environ.items():
        if SECRET_NAME.search(name) and len(value) >= SHORTEST_SECRET:
            text = text.replace(value, "[secret]")
    text = URL_LOGIN.sub("[secret]@", HUB_TOKEN.sub("[secret]", text))
    text = SERVER.sub(r"\1\2…", text)
    # A space ends a path for the pattern below, so the folders that are known by name go first.
    for folder, stand_in in ((Path.cwd(), ""), (Path.home(), "/home/")):
        if " " in str(folder):
            text = text.replace(f"{folder}/", stand_in)
    return ABSOLUTE_PATH.sub(lambda match: public_name(match[0].removeprefix("file://")), text)
