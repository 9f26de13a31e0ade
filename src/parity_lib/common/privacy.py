"""Keep local paths and credentials out of what is published."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import TextIO

# Two or more components from the root, and not the tail of a URL, a relative path or a closing tag.
ABSOLUTE_PATH = re.compile(r"(?<![\w.:/<…+=-])(?:file://)?(?:/[\w.@+~-]+){2,}|(?<=[=:])(?:/[\w.@+~-]+){2,}")
QUOTED_PATH = re.compile(r"""(["'])((?:/|~/|\.\./)[^"'\n]*/[^"'\n]*)\1""")
"""Between quotes, a path may hold spaces."""
URL_QUERY = re.compile(r"""(\bhttps?://[^\s"'?]+\?)[^\s"')]+""")
HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{20,}")
URL_LOGIN = re.compile(r"(?<=://)[^/\s@]+@")
SERVER = re.compile(
    r"""(?<=candidate = ['"])(https?://)[^'"\s]+|(https?://)(?:localhost|127[\d.]+|\[::1\]):\d+""", re.I
)
"""A server's address may be private, and a local port changes from run to run."""
SECRET_NAME = re.compile(r"(?:^|_)(?:TOKEN|SECRET|KEY|APIKEY|PASS|PAT|AUTH)(?:_|$)|PASSWORD", re.IGNORECASE)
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
    """For a failure that a run survives: print it to the terminal, and return the part that a report may hold."""
    if FOREIGN.search(str(error)):
        print(f"parity: {error}", file=terminal(), flush=True)
    return scrub(str(error))


def terminal_descriptor() -> int:
    """Of the standard error that this process was started with. In a Jupyter kernel that is no cell's output."""
    with suppress(OSError):
        return sys.stderr.fileno()
    return 2


def terminal() -> TextIO:
    return os.fdopen(terminal_descriptor(), "w", errors="backslashreplace", closefd=False)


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
    text = SERVER.sub(r"\1\2…", URL_QUERY.sub(r"\1…", text))
    text = QUOTED_PATH.sub(lambda match: f"{match[1]}{public_name(match[2])}{match[1]}", text)
    # A space ends a path for the pattern below, so the folders that are known by name go first.
    for folder, stand_in in ((Path.cwd(), ""), (Path.home(), "/home/")):
        if " " in str(folder):
            text = text.replace(f"{folder}/", stand_in)
    return ABSOLUTE_PATH.sub(lambda match: public_name(match[0].removeprefix("file://")), text)
