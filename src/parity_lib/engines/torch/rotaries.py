"""RoPE whose frequencies depend on the length of the sequence."""

import inspect
from functools import partial
from typing import Any


def steady_frequencies(model: Any, shift: int) -> None:
    """Let each sequence have the frequencies of its own length, and turn all of its positions by `shift`.

    transformers keeps the frequencies of dynamic RoPE from the longest sequence so far, until a short one comes.
    """
    for module in model.modules():
        kinds = str(getattr(module, "rope_type", "")) if hasattr(module, "original_max_seq_len") else ""
        if "dynamic" in kinds:
            module.register_forward_pre_hook(_forget, with_kwargs=True)
        if shift and ("dynamic" in kinds or "longrope" in kinds):
            module.register_forward_hook(partial(_shifted, shift), with_kwargs=True)


def _arguments(rotary: Any, given: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    return dict(inspect.signature(rotary.forward).bind(*given, **options).arguments)


def _forget(rotary: Any, given: tuple[Any, ...], options: dict[str, Any]) -> None:
    arguments = _arguments(rotary, given, options)
    if arguments["position_ids"].min() == 0:
        rotary.forward(**arguments | {"position_ids": 0 * arguments["position_ids"][..., :1]})


def _shifted(shift: int, rotary: Any, given: tuple[Any, ...], options: dict[str, Any], _output: Any) -> Any:
    """Without its decorators, `forward` keeps the frequencies that the true positions have just chosen."""
    arguments = _arguments(rotary, given, options)
    return inspect.unwrap(type(rotary).forward)(
        rotary, **arguments | {"position_ids": arguments["position_ids"] + shift}
    )
