"""Step into the calls of one torch or MLX module."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any


def replace_call(module: Any, call: Callable[..., Any]) -> Callable[[], None]:
    """MLX has no hooks, and Python looks for `__call__` on the class, so the module gets a class of its own."""
    own = type(module)
    attributes = {"__call__": call, "__module__": own.__module__, "__qualname__": own.__qualname__}
    object.__setattr__(module, "__class__", type(own.__name__, (own,), attributes))
    return lambda: object.__setattr__(module, "__class__", own)


def before_call(module: Any, look: Callable[[list[Any]], None]) -> Callable[[], None]:
    """Show `look` the arguments of each call. A graph that torch compiles is left as it would be, and shows nothing."""
    if hasattr(module, "register_forward_pre_hook"):
        is_compiling = sys.modules["torch"].compiler.is_compiling

        def hook(_module: Any, given: tuple[Any, ...], options: dict[str, Any]) -> None:
            if not is_compiling():
                look([*given, *options.values()])

        return module.register_forward_pre_hook(hook, with_kwargs=True).remove
    own_call = type(module).__call__

    def call(self: Any, *given: Any, **options: Any) -> Any:
        look([*given, *options.values()])
        return own_call(self, *given, **options)

    return replace_call(module, call)


@dataclass(frozen=True, eq=False)
class Named:
    """A module and its path. An MLX module is a dict, and cannot be a key itself."""

    path: str
    module: Any


Hook = Callable[[list[Any], Any], Any]
"""Takes the arguments of a call and, after it, its output. It may return a function that maps each to another."""


@contextmanager
def hooked(before: Mapping[Named, Hook], after: Mapping[Named, Hook]) -> Iterator[None]:
    """They see only the caller's own calls, also where several cases walk through a model together."""
    active = ContextVar("hooked", default=False)
    active.set(True)

    def guarded(hook: Hook | None, given: Any, options: Any, output: Any = None) -> Any:
        if hook is None or not active.get():
            return None
        active.set(False)  # a hook may call its own module
        try:
            return hook([*given, *options.values()], output)
        finally:
            active.set(True)

    with ExitStack() as stack:
        for named in dict.fromkeys([*before, *after]):
            hooks = partial(guarded, before.get(named)), partial(guarded, after.get(named))
            (_hook_torch if hasattr(named.module, "register_forward_hook") else _hook_mlx)(named.module, *hooks, stack)
        if "torch._dynamo" in sys.modules:  # a compiled graph would be built again around each hook
            stack.enter_context(sys.modules["torch"].compiler.set_stance("force_eager"))
        yield


def _hook_torch(module: Any, before: Any, after: Any, stack: ExitStack) -> None:
    """The input is seen before any hook of the user's, and the output after them all."""

    def entering(_module: Any, given: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if (swap := before(given, options)) is None:
            return None
        return tuple(map(swap, given)), {name: swap(value) for name, value in options.items()}

    def leaving(_module: Any, given: tuple[Any, ...], options: dict[str, Any], output: Any) -> Any:
        if (swap := after(given, options, output)) is None:
            return None
        return type(output)(map(swap, output)) if type(output) in (tuple, list) else swap(output)

    stack.callback(module.register_forward_pre_hook(entering, with_kwargs=True, prepend=True).remove)
    stack.callback(module.register_forward_hook(leaving, with_kwargs=True).remove)


def _hook_mlx(module: Any, before: Any, after: Any, stack: ExitStack) -> None:
    """An MLX module is only watched."""
    if not callable(module):
        return
    own_call = type(module).__call__

    def call(self: Any, *given: Any, **options: Any) -> Any:
        before(given, options)
        output = own_call(self, *given, **options)
        after(given, options, output)
        return output

    stack.callback(replace_call(module, call))
