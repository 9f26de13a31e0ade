"""What transformers' loader makes of a checkpoint's tensors."""

from collections.abc import Iterator
from typing import Any

from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key


def targets(model: Any, tensors: dict[str, Any], conversions: list[Any]) -> Iterator[tuple[str, str]]:
    """Each tensor of the checkpoint, with the name of a parameter that transformers makes from it."""
    own, prefix = model.state_dict(), model.base_model_prefix
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    for key in tensors:
        target, _ = rename_source_key(key, renamings, converters, prefix, own)
        yield key, target if target in own else key
