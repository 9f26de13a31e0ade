"""A PEFT adapter in a transformers model."""

from typing import Any

from parity_lib.common.errors import ParityError
from parity_lib.runtime.checkpoint import Checkpoint

MAGNITUDE = "lora_magnitude_vector"


def add_adapter(model: Any, checkpoint: Checkpoint) -> None:
    from peft import load_peft_weights

    found = model.load_adapter(str(checkpoint.folder))
    unfit = {*found.missing_keys, *found.unexpected_keys}
    if any(MAGNITUDE in name for name in unfit):  # transformers passes over these tensors of DoRA
        stored = load_peft_weights(str(checkpoint.folder), device="cpu").items()
        names = ((name.removeprefix("base_model.model.").removesuffix(".weight"), tensor) for name, tensor in stored)
        magnitudes = {f"{name}.default.weight": tensor for name, tensor in names if name.endswith(MAGNITUDE)}
        unused = model.load_state_dict(magnitudes, strict=False).unexpected_keys
        unfit = {*unused, *(name for name in unfit if not {name, f"{name}.weight"} & magnitudes.keys())}
    if unfit:
        raise ParityError(f'the adapter "{checkpoint.name}" does not fit its base: {min(unfit)} is on one side only')
    model.eval()


def merge_adapter(model: Any, checkpoint: Checkpoint, unwrap: bool = False) -> None:
    """With `unwrap`, its tensors get the plain model's names again."""
    if not checkpoint.has_adapter:
        raise ParityError(f'"{checkpoint.name}" is no adapter, so there is nothing to merge')
    from peft.tuners.tuners_utils import BaseTunerLayer

    for path, module in list(model.named_modules()):
        if isinstance(module, BaseTunerLayer):
            module.merge()
            if unwrap:
                model.set_submodule(path, module.get_base_layer())
