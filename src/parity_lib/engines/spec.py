"""What the text of `candidate` or `reference` names."""

import importlib.util
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from parity_lib.errors import ParityError, needs_extra, suggest
from parity_lib.privacy import public_name

RECORDING_FILE = "recording.json"
ATTENTIONS = ("eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3")
OPTIONS = {
    "torch": (*ATTENTIONS, "compile"),
    "mlx": ("4bit", "8bit"),
    "mtplx": (),
    "tilelang": (),
    "laya": ("tilelang", "compile", "onnx"),
}
MODULES = {
    "torch": ("torch", "transformers"),
    "mlx": ("mlx", "mlx_lm", "transformers"),
    "mtplx": ("mtplx", "mlx", "mlx_lm", "transformers"),
    "tilelang": ("tilelang", "torch", "transformers"),
    "laya": ("laya", "torch", "transformers"),
}
RUNTIMES = ("vllm", "llama.cpp")
TECHNIQUES = {"grammar": ("xgrammar", "jsonschema", "lark", "regex", "torch", "transformers")}


@dataclass(frozen=True)
class EngineSpec:
    kind: str
    """A built-in engine, or "function", "recording", "server" (a URL) or "runtime" (a server to launch)."""
    name: str
    """How reports name it."""
    options: tuple[str, ...] = ()
    source: str = ""
    """The recording's folder, the server's URL, or the file or module of the function."""
    function: str | Callable[..., Any] = ""

    @property
    def attention(self) -> str | None:
        return next((option for option in self.options if option in ATTENTIONS), None)

    @property
    def bits(self) -> int | None:
        return next((int(option[0]) for option in self.options if option.endswith("bit")), None)


TORCH = EngineSpec("torch", "torch")
MLX = EngineSpec("mlx", "mlx")
LAYA = EngineSpec("laya", "laya")


def parse_engine(engine: str | Callable[..., Any]) -> EngineSpec:
    if callable(engine):
        return EngineSpec("function", getattr(engine, "__name__", type(engine).__name__), function=engine)
    name, *options = engine.split("+")
    if name in OPTIONS:
        return _built_in(name, options)
    if engine in RUNTIMES:
        return EngineSpec("runtime", engine)
    if is_url(engine):
        return _server(engine)
    path = Path(engine).expanduser()
    if (path / RECORDING_FILE).is_file():
        return EngineSpec("recording", public_name(engine), source=str(path.resolve()))
    if path.is_dir():
        raise ParityError(f'"{engine}" holds no {RECORDING_FILE}; if it is a checkpoint, give it as candidate_model')
    if re.fullmatch(r"[\w.-]+:\d+(/.*)?", engine):
        raise ParityError(f'"{engine}" looks like a server; put http:// or https:// before it')
    if ":" in engine:
        return _function(engine)
    if engine.endswith(".py"):
        raise ParityError(f'"{engine}" names no function; write {engine}:function')
    raise ParityError(f'"{engine}" is not an engine, a recording or file.py:function; {suggest(name, OPTIONS)}')


def is_url(engine: object) -> bool:
    return isinstance(engine, str) and re.match(r"https?://", engine, re.IGNORECASE) is not None


def _server(url: str) -> EngineSpec:
    """Reports never hold its address."""
    try:
        parts = urlsplit(url.strip())
        valid = bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise ParityError("the server's URL has no valid host and port; write it as http://HOST:PORT")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ParityError("a server's URL takes no login and no query; put its API key in PARITY_API_KEY")
    return EngineSpec("server", "server", source=url.strip())


def _built_in(name: str, options: list[str]) -> EngineSpec:
    for option in options:
        if option not in OPTIONS[name]:
            hint = suggest(option, OPTIONS[name]) if OPTIONS[name] else "it takes none"
            raise ParityError(f'the {name} engine has no option "{option}"; {hint}')
    exclusive = [option for option in options if (name, option) != ("torch", "compile")]
    if len(exclusive) > 1:
        raise ParityError(f"the {name} engine takes only one of {' and '.join(exclusive)}")
    return EngineSpec(name, "+".join([name, *options]), tuple(options))


def _function(engine: str) -> EngineSpec:
    source, _, function = engine.rpartition(":")
    if not function.isidentifier():
        raise ParityError(f'"{engine}" names no function; write file.py:function or package.module:function')
    if not source.endswith(".py"):
        if not all(part.isidentifier() for part in source.split(".")):
            raise ParityError(f'"{source}" is neither a .py file nor the name of a module')
        return EngineSpec("function", engine, source=source, function=function)
    path = Path(source).expanduser()
    if not path.is_file():
        raise ParityError(f'"{source}" does not exist; a path is relative to the working directory')
    return EngineSpec("function", f"{public_name(source)}:{function}", source=str(path.resolve()), function=function)


def require_extra(extra: str) -> None:
    """Stop with the install command unless the libraries of this engine are there."""
    missing = [module for module in (MODULES | TECHNIQUES)[extra] if importlib.util.find_spec(module) is None]
    if missing and extra == "mtplx":
        raise ParityError(
            "the mtplx engine needs an environment of its own; make one with pip install '.[mtplx]' in a checkout of "
            "parity, run parity record mtplx there, and give the recording as candidate (docs/cache.md)"
        )
    if missing:
        raise needs_extra(f"the {extra} engine needs {' and '.join(missing)}", extra)
