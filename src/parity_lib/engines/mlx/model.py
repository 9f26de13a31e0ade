"""mlx-lm models: on a CPU under Linux, and on Metal on a Mac."""

import contextlib
import inspect
import io
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map_with_path
from mlx_lm import models, utils
from mlx_lm.generate import BatchGenerator, generate_step, generation_stream
from mlx_lm.sample_utils import make_logits_processors, make_sampler

from parity_lib.common.errors import ParityError
from parity_lib.common.precision import coarsest
from parity_lib.core.generation import FEATURES, Generation, Sampling, Samplings, each_row
from parity_lib.engines.mlx import BITS
from parity_lib.engines.mlx.precision import restore_tensors, undo_rounding
from parity_lib.runtime.checkpoint import Checkpoint
from parity_lib.runtime.hardware import OWN_BLAS, mlx_blas, processor
from parity_lib.runtime.runner import Load, Runner, WeightMismatchError
from parity_lib.runtime.weights.lazy import Readers

GROUP_SIZE = 64
ORDER = ("top_p", "min_p", "top_k", "temperature")
"""As mlx-lm's `make_sampler` applies them."""


def load(request: Load) -> Runner:
    checkpoint = request.checkpoint
    if checkpoint.task != "causal":
        raise ParityError(f'mlx-lm runs causal language models, and "{checkpoint.name}" is not one')
    if checkpoint.has_adapter:
        raise ParityError(f'"{checkpoint.name}" is a PEFT adapter; merge it, and give that as candidate_model')
    if checkpoint.gguf:
        raise ParityError(f'"{checkpoint.name}" is a GGUF file, which mlx-lm does not load')
    use_device(request.device)
    model = _as_stored(request)
    stored_bytes = _bytes(model)
    cast(model, getattr(mx, request.dtype))
    mx.eval(model.parameters())
    runner = adopt(model)
    runner.eager, runner.weight_bytes = True, stored_bytes if runner.quantized else None
    runner.notes = undo_rounding(model, checkpoint, request.dtype)
    if checkpoint.has_tokenizer:
        runner.tokenizer = utils.load_tokenizer(checkpoint.folder, {"trust_remote_code": checkpoint.trust_remote_code})
    return runner


def _as_stored(request: Load) -> Any:
    """It is cast only afterwards, so that every precision has the same integer weights."""
    checkpoint = request.checkpoint
    model, config = utils.load_model(checkpoint.folder, lazy=True, trust_remote_code=checkpoint.trust_remote_code)
    for option in request.engine.options:
        _quantize(model, config, BITS[option], checkpoint.name)
    return model


def _lazy_model(request: Load) -> Any:
    cast(model := _as_stored(request), getattr(mx, request.dtype))
    return model


def _bytes(model: Any) -> int:
    return sum(array.nbytes for _, array in tree_flatten(model.parameters()))


def read_weights(request: Load, like: Any) -> Readers:
    """What `load` would hold, dequantized. MLX keeps what it has computed, so each tensor is let go once it is read."""
    from parity_lib.engines.mlx.layout import as_transformers  # it imports torch

    use_device("cpu")
    model = _lazy_model(request)
    unread: dict[str, Any] = {}

    def read(name: str) -> Any:
        if name not in unread:
            restore_tensors(fresh := _lazy_model(request), request.checkpoint)
            unread.update(_dequantized(fresh))
        return unread.pop(name)

    return as_transformers(_dequantized(model).keys(), read, getattr(model, "sanitize", dict), like)


def cast(model: Any, dtype: Any) -> None:
    """As mlx-lm's converter does it: a model may keep some tensors in float32."""
    narrows = getattr(model, "cast_predicate", lambda _: True)

    def narrowed(name: str, array: Any) -> Any:
        if not mx.issubdtype(array.dtype, mx.floating) or array.dtype == dtype:
            return array
        return array.astype(dtype if narrows(name) else mx.float32)

    model.update(tree_map_with_path(narrowed, model.parameters()))


def model_types() -> set[str]:
    own = {module.name for module in pkgutil.iter_modules(models.__path__)}
    return own | {name for name, module in utils.MODEL_REMAPPING.items() if module in own}


def working_devices() -> list[str]:
    one, devices = mx.ones((2, 2)), {"gpu": mx.gpu, "cpu": mx.cpu}
    working = [
        name
        for name, device in devices.items()
        if mx.is_available(device) and mx.matmul(one, one, stream=device).sum() == 8
    ]
    slow = sys.platform == "linux" and mlx_blas() == OWN_BLAS
    hint = "; OpenBLAS, such as Debian's libopenblas0, makes float32 many times faster" if slow else ""
    return [f"{name} ({_device_name(devices[name])}{hint if name == 'cpu' else ''})" for name in working]


def _device_name(device: Any) -> str:
    return f"{processor()}, {mlx_blas()}" if device == mx.cpu else str(mx.device_info()["device_name"])


def use_device(name: str) -> None:
    if name not in ("auto", "cpu") and not mx.is_available(mx.gpu):
        raise ParityError(f'MLX has no device "{name}" here; `parity doctor` lists the devices that work')
    mx.set_default_device(mx.gpu if name != "cpu" and mx.is_available(mx.gpu) else mx.cpu)
    if sys.platform == "linux" and mx.default_device() == mx.cpu:
        _start_threads()


def _start_threads() -> None:
    """MLX wakes a stream's thread for each operation, which on a busy machine interrupts the thread that queues them.

    Linux lets no batch thread interrupt another, and a new thread takes the policy of the one that starts it.
    """
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
            for stream in (mx.default_stream(mx.cpu), generation_stream):
                mx.eval(mx.add(0, 0, stream=stream))


def _quantize(model: Any, config: dict[str, Any], bits: int, name: str) -> None:
    if _quantized_layers(model):
        raise ParityError(f'"{name}" is quantized already; run it with the plain mlx engine')
    with contextlib.redirect_stdout(io.StringIO()):
        utils.quantize_model(model, config, GROUP_SIZE, bits)
    if not _quantized_layers(model):
        raise ParityError(f'no layer of "{name}" can be quantized: MLX needs widths that are multiples of {GROUP_SIZE}')


def adopt(model: Any) -> Runner:
    """Drive an mlx-lm model through its forward pass and through mlx-lm's two decoding loops, if it takes a cache."""

    def logits(ids: list[int]) -> Any:
        output = model(mx.array([ids]))
        mx.eval(output)
        return output

    runner = describe(model)
    runner.logits = logits
    parameters = inspect.signature(type(model).__call__).parameters.values()
    if any(each.name == "cache" or each.kind == each.VAR_KEYWORD for each in parameters):
        runner.generate = lambda prompts, sampling: generate(model, prompts, sampling)
        runner.driven, runner.framework, runner.order, runner.features = model, "mlx", ORDER, FEATURES
        # mlx-lm's server asks the same, and takes one request at a time otherwise.
        runner.batches = all(hasattr(each, "merge") for each in getattr(model, "make_cache", list)())
    return runner


def describe(model: Any) -> Runner:
    """What can be read from the parameters of any MLX module."""
    dtypes = {str(array.dtype).rpartition(".")[2] for _, array in tree_flatten(model.parameters())}
    return Runner(
        module=model,
        weights=lambda _shapes: _one_by_one(_dequantized(model)),
        weights_for_the_reference=partial(_for_the_reference, model),
        synchronize=mx.synchronize,
        precision=coarsest(dtypes),
        quantized=bool(_quantized_layers(model)),
        weight_bytes=_bytes(model) if _quantized_layers(model) else None,
        device=_device_name(mx.default_device()),
    )


def size(model: Any) -> int:
    return sum(array.size for _, array in tree_flatten(model.parameters()))


def _quantized_layers(model: Any) -> dict[str, Any]:
    return {path: module for path, module in model.named_modules() if "scales" in module and hasattr(module, "bits")}


def _dequantized(model: Any) -> dict[str, Any]:
    """Every tensor by name. None is computed until it is read."""
    layers, tensors = _quantized_layers(model), {}
    for name, array in tree_flatten(model.parameters()):
        path, _, attribute = name.rpartition(".")
        if path not in layers or attribute == "bias":
            tensors[name] = array
        elif attribute == "weight":
            layer = layers[path]
            scales, biases = (_widen(layer.get(part)) for part in ("scales", "biases"))
            tensors[name] = mx.dequantize(array, scales, biases, layer.group_size, layer.bits, layer.mode)
    return tensors


def _one_by_one(tensors: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    return ((name, tensors.pop(name)) for name in list(tensors))


def _for_the_reference(model: Any, checkpoint: Checkpoint) -> Iterator[tuple[str, Any]]:
    from parity_lib.engines.mlx.layout import as_transformers  # these import torch
    from parity_lib.engines.torch.model import skeleton

    tensors, sanitize = _dequantized(model), getattr(model, "sanitize", dict)
    for name, read in as_transformers(set(tensors), tensors.pop, sanitize, skeleton(checkpoint)).items():
        try:
            yield name, read()
        except WeightMismatchError:  # the reference will name what it lacks
            return


def _widen(array: Any) -> Any:
    return array.astype(mx.float32) if array is not None and mx.issubdtype(array.dtype, mx.floating) else array


def keeper(steps: list[Any]) -> Callable[[Any, Any], Any]:
    """A logits processor that changes nothing. mlx-lm's log-probabilities are too coarse: it normalises in 16 bits."""

    def keep(_tokens: Any, logits: Any) -> Any:
        steps.append(logits)
        return logits

    return keep


def seeded_sampler(sampling: Sampling) -> Callable[[Any], Any]:
    if sampling.temperature:
        mx.random.seed(sampling.seed)
    return make_sampler(sampling.temperature, sampling.top_p, sampling.min_p, top_k=sampling.top_k)


def penalties(sampling: Sampling, prompt: list[int], unseen: int = 0) -> list[Any]:
    """mlx-lm's own. They count a window of the text, so each is handed the part that `Sampling` says it counts.

    `unseen` is how many tokens of the prompt the loop leaves out of that text.
    """
    size, before = len(prompt) + sampling.max_tokens, mx.array(prompt[:unseen], mx.int32)
    on_all = make_logits_processors(
        repetition_penalty=sampling.repetition_penalty * (sampling.repetition_penalty != 1),
        repetition_context_size=size,
    )
    on_the_answer = make_logits_processors(
        presence_penalty=sampling.presence_penalty,
        presence_context_size=size,
        frequency_penalty=sampling.frequency_penalty,
        frequency_context_size=size,
    )

    def counting(start: int, penalty: Any, tokens: Any, logits: Any) -> Any:
        return penalty(mx.concatenate([before, tokens.astype(mx.int32)])[start:], mx.array(logits))

    return [
        *(partial(counting, 0, each) for each in on_all),
        *(partial(counting, len(prompt), each) for each in on_the_answer),
    ]


def generate(
    model: Any, prompts: list[list[int]], sampling: Samplings, processors: Sequence[Any] = ()
) -> list[Generation]:
    """`processors` is empty, or has a logits processor for each prompt."""
    if len(prompts) == 1:
        return [_generate_alone(model, prompts[0], each_row(sampling, 1)[0], processors)]
    return _generate_batch(model, prompts, sampling, processors)


def _generate_alone(model: Any, prompt: list[int], sampling: Sampling, processors: Sequence[Any]) -> Generation:
    tokens: list[int] = []
    steps: list[Any] = []
    options = {
        "sampler": seeded_sampler(sampling),
        "logits_processors": [keeper(steps), *processors, *penalties(sampling, prompt)],
    }
    for token, _ in generate_step(mx.array(prompt), model, max_tokens=sampling.max_tokens, **options):
        tokens.append(token)
        if token in sampling.stop_ids:
            break
    return Generation(tokens, logits=mx.concatenate(steps[: len(tokens)]))


def _generate_batch(
    model: Any, prompts: list[list[int]], sampling: Samplings, processors: Sequence[Any]
) -> list[Generation]:
    """mlx-lm prefills 8 rows at a time and decodes 32, so further rows join a batch that is under way."""
    steps: list[list[Any]] = [[] for _ in prompts]
    own = each_row(sampling, len(prompts))
    samplers = {each: seeded_sampler(each) for each in own}
    with contextlib.closing(BatchGenerator(model, stop_tokens=[[token] for token in own[0].stop_ids])) as batch:
        chains = [
            [keeper(kept), *processors[row : row + 1], *penalties(own[row], prompts[row])]
            for row, kept in enumerate(steps)
        ]
        lengths = [each.max_tokens for each in own]
        rows = batch.insert(prompts, lengths, samplers=[samplers[each] for each in own], logits_processors=chains)
        tokens: dict[int, list[int]] = {row: [] for row in rows}
        while responses := batch.next_generated():
            for response in responses:
                tokens[response.uid].append(response.token)
    return [
        Generation(tokens[row], logits=mx.concatenate(kept[: len(tokens[row])]))
        for row, kept in zip(rows, steps, strict=True)
    ]
