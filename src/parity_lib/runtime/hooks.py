"""Step into the calls of one torch or MLX module. Each function returns what undoes it."""

import sys
from collections.abc import Callable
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
