"""The user's own function as an engine."""

import importlib.util
import inspect
import sys
import types
from collections.abc import Callable, Iterable
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from parity_lib.common.errors import ParityError, suggest
from parity_lib.core.engines import EngineSpec
from parity_lib.core.generation import FEATURES, ORDER
from parity_lib.core.plugins import engines
from parity_lib.runtime.runner import Load, Runner, takes_segments


def load(request: Load) -> Runner:
    function = find_function(request.engine)
    model = request.checkpoint.name
    model = str(request.checkpoint.folder) if model.startswith("~") else model
    returned, takes_dtype = call(function, model, request)
    thing, tokenizer = returned if isinstance(returned, tuple) and len(returned) == 2 else (returned, None)
    runner = _adopt(thing, request.engine.name)
    for module in [thing] if _engine_of(thing) else _held_models(thing, [runner.logits, runner.generate]):
        if undo_rounding := getattr(_engine_of(module), "undo_rounding", None):
            runner.notes += undo_rounding(module, request.checkpoint, _engine_of(module).describe(module).precision)
    runner.takes_dtype, runner.function = takes_dtype, function
    runner.tokenizer = tokenizer if tokenizer is not None else getattr(thing, "tokenizer", None)
    if not hasattr(runner.tokenizer, "apply_chat_template"):
        runner.tokenizer = None
    return runner


def call(function: Callable[..., Any], model: str, request: Load) -> tuple[Any, bool]:
    """What the user's function returns, and whether it took a dtype."""
    if _accepts(function, 2):
        return function(model, request.dtype), True
    if _accepts(function, 1):
        return function(model), False
    raise ParityError(f"{request.engine.name} must take (model, dtype), or (model) if it has one precision")


def _accepts(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    return True


def find_function(engine: EngineSpec) -> Callable[..., Any]:
    if callable(engine.function):
        return engine.function
    module = _run_file(Path(engine.source)) if engine.source.endswith(".py") else _import(engine.source)
    function = getattr(module, engine.function, None)
    if not callable(function):
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        hint = suggest(engine.function, own) if own else "it defines none"
        raise ParityError(f'{engine.name}: there is no function "{engine.function}"; {hint}')
    return function


def _run_file(path: Path) -> types.ModuleType:
    """From its source, never from bytecode: Python misses an edit that keeps the size and falls in the same second."""
    library = importlib.util.find_spec(path.stem) if path.stem.isidentifier() else None
    if library and library.origin and library.submodule_search_locations:
        importlib.import_module(path.stem)  # first, or a file called tilelang.py would be taken for the library
    sys.path.insert(0, str(path.parent))  # as `python file.py` does, so that an edited copy of a library wins
    module = sys.modules["parity_user_code"] = types.ModuleType("parity_user_code")
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _import(name: str) -> types.ModuleType:
    sys.path.insert(0, str(Path.cwd()))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{name}.".startswith(f"{error.name}."):
            raise
        raise ParityError(
            f'there is no module "{name}"; install it, or give the function as file.py:function'
        ) from None


def source_file(engine: EngineSpec) -> Path | None:
    """The file that defines a function given by name, once it is loaded."""
    if engine.kind != "function" or callable(engine.function):
        return None
    return Path(engine.source if engine.source.endswith(".py") else inspect.getfile(sys.modules[engine.source]))


def _engine_of(thing: Any) -> Any:
    """The engine module that can drive this module. A framework that nobody imported has made no object."""
    for engine in engines().values():
        if engine.adopts in sys.modules and isinstance(thing, sys.modules[engine.adopts].Module):
            return importlib.import_module(engine.module)
    return None


def _adopt(thing: Any, name: str) -> Runner:
    engine = _engine_of(thing)
    offered = {
        method: getattr(thing, method) for method in ("logits", "generate") if callable(getattr(thing, method, None))
    }
    is_transformers = hasattr(thing, "can_generate")
    if engine is not None and not is_transformers and "generate" in offered and _counts_its_tokens(offered["generate"]):
        del offered["generate"]
    if engine is not None and "logits" not in offered and (is_transformers or not offered):
        return replace(engine.adopt(thing), features=_features(thing, name))
    if not offered:
        raise ParityError(
            f"{name} returned a {type(thing).__name__}; it must return a torch or MLX module from ids to logits, "
            "or an object with logits(ids) or generate(prompts, sampling)"
        )
    held = [thing] if engine else _held_models(thing, offered.values())
    runner = _engine_of(held[0]).describe(held[0]) if len(held) == 1 else Runner()
    if len(held) == 2 and len(precisions := {_engine_of(model).describe(model).precision for model in held}) == 1:
        runner.precision = precisions.pop()  # a target and its drafter, whichever is which
    runner.logits, runner.generate = offered.get("logits"), offered.get("generate")
    if runner.logits is not None and takes_segments(runner.logits):
        runner.logits, runner.takes_segments = _with_optional_segments(runner.logits), True
    if is_transformers and engine is not None:
        stock = engine.adopt(thing)
        runner.generate, runner.driven, runner.framework = stock.generate, stock.driven, stock.framework
    runner.store = thing if "generate" in offered else None
    order, runner.features = _order(thing, name), _features(thing, name)
    runner.order, runner.presumed_order = order or ORDER, not (order or runner.features or runner.driven)
    runner.draft_logits = getattr(thing, "draft_logits", None) or _likely_drafter(held)
    return runner


def _counts_its_tokens(generate: Callable[..., Any]) -> bool:
    """Such a `generate` is the module's own, as nanoGPT has it, and takes no `Sampling`."""
    return "max_new_tokens" in inspect.signature(generate).parameters


def _with_optional_segments(logits: Callable[..., Any]) -> Callable[..., Any]:
    """One that requires segments gets zeros for a case that has none."""
    if _accepts(logits, 1):
        return logits
    return lambda ids, token_type_ids=None: logits(ids, token_type_ids=token_type_ids or [0] * len(ids))


def _order(thing: Any, name: str) -> tuple[str, ...] | None:
    """An attribute of this name that lists no filter is about something else, such as the order of an n-gram."""
    order = getattr(thing, "order", None)
    if not isinstance(order, tuple | list) or not any(isinstance(step, str) and step in ORDER for step in order):
        return None
    if sorted(order) not in (sorted(ORDER), sorted([*ORDER, "min_p"])):
        raise ParityError(f"{name}: order is {order}; it must list each of {', '.join(ORDER)} once, and may list min_p")
    return tuple(order)


def _features(thing: Any, name: str) -> frozenset[str]:
    """An attribute of this name that is no collection of words is about something else, such as a model's layers."""
    features = getattr(thing, "features", None)
    if not isinstance(features, set | frozenset | tuple | list) or not all(isinstance(each, str) for each in features):
        return frozenset()
    known = FEATURES.intersection(features)
    if (unknown := sorted(set(features) - known)) and (known or get_close_matches(unknown[0], FEATURES, cutoff=0.8)):
        raise ParityError(f'{name}: "{unknown[0]}" is not a feature; {suggest(unknown[0], sorted(FEATURES))}')
    return known


def _likely_drafter(held: list[Any]) -> Callable[[list[int]], Any] | None:
    """The smaller of two models, or else the second. A wrong guess costs a test its power, and raises no alarm."""
    if len(held) != 2:
        return None
    drafter = min(reversed(held), key=lambda model: _engine_of(model).size(model))
    return lambda ids: _engine_of(drafter).adopt(drafter).logits(ids)


def module_of(runner: Runner) -> Any:
    """The torch or MLX module that does a runner's work, if one can be seen."""
    if known := [each for each in (runner.model, runner.driven, runner.module) if each is not None]:
        return known[0]
    methods = [method for method in (runner.logits, runner.generate) if method is not None]
    owner = getattr(methods[0], "__self__", runner.store) if methods else None
    held = [owner] if _engine_of(owner) else _held_models(owner, methods)
    return held[0] if len(held) == 1 else None


def _held_models(wrapper: Any, methods: Iterable[Any]) -> list[Any]:
    """A wrapper keeps its model in an attribute or a closure. Its parameters tell the precision and the weights."""
    values = list(getattr(wrapper, "__dict__", {}).values())
    for method in methods:
        if not inspect.isfunction(function := inspect.unwrap(getattr(method, "__func__", method))):
            continue
        values += inspect.getclosurevars(function).nonlocals.values()
    return list({id(value): value for value in values if _engine_of(value)}.values())
