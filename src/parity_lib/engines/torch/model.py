"""transformers models: on a CPU, CUDA or MPS; causal, masked or classifying."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

from parity_lib.common.arrays import Array
from parity_lib.common.errors import ParityError
from parity_lib.common.precision import Precision, coarsest
from parity_lib.core.generation import Generation, Sampling
from parity_lib.engines.torch import ATTENTIONS
from parity_lib.engines.torch import weights as torch_weights
from parity_lib.engines.torch.adapters import add_adapter, merge_adapter
from parity_lib.engines.torch.choices import Choices
from parity_lib.engines.torch.devices import device_name, pick_device
from parity_lib.engines.torch.devices import working_devices as working_devices
from parity_lib.engines.torch.eager_rows import in_rows
from parity_lib.engines.torch.gguf import round_activations
from parity_lib.engines.torch.head import Head, logit_chunks
from parity_lib.engines.torch.products import widen_products
from parity_lib.engines.torch.replacement import Replacement, on_one_thread, unread_tensors
from parity_lib.engines.torch.rotaries import steady_frequencies
from parity_lib.engines.torch.streaming import Stream
from parity_lib.runtime.checkpoint import TORCH, Checkpoint
from parity_lib.runtime.float32 import multiplies_in_float32, use_true_float32
from parity_lib.runtime.roles import role_of
from parity_lib.runtime.runner import Load, Runner, WeightMismatch, WeightMismatchError, Weights, takes_segments
from parity_lib.runtime.weights.sources import own_weights

LOADERS = {
    "causal": "AutoModelForCausalLM",
    "masked": "AutoModelForMaskedLM",
    "classifier": "AutoModelForSequenceClassification",
}
POSITION_SHIFT = 4096
MOST_COMPILATIONS = 64
ORDER = ("temperature", "top_k", "top_p", "min_p")
FEATURES = frozenset({"repetition_penalty", "min_p"})
UNCOMPILED_DECODING = (
    "Decoding was checked uncompiled: torch.compile(model) leaves generate alone. Compile model.forward to cover it."
)
DROPOUT = "The model is in training mode, so its dropout is on. Call model.eval() if that is not how it is served."

# A checkpoint's generation config may bend the choice of tokens. Its caches and chunking are the path under test.
UNSET = (
    "bad_words_ids", "begin_suppress_tokens", "exponential_decay_length_penalty", "forced_bos_token_id",
    "forced_eos_token_id", "guidance_scale", "max_length", "max_time", "min_new_tokens",
    "no_repeat_ngram_size", "penalty_alpha", "repetition_penalty", "sequence_bias", "stop_strings", "suppress_tokens",
    "watermarking_config", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff", "encoder_repetition_penalty",
)  # fmt: skip
PLAIN_CHOICE = dict.fromkeys(UNSET) | {"min_length": 0, "num_beams": 1, "num_return_sequences": 1}


def load(request: Load) -> Runner:
    device = pick_device(request.device)
    if request.device == "auto" and device == "cuda" and request.gpu_bytes > torch.cuda.mem_get_info()[0]:
        device = "cpu"
    if request.reordering == "float64" and device == "mps":
        device = "cpu"
    stream = Stream(device) if request.streamed else None
    model = load_model(request, stream).to(device)
    if request.reordering == "shifted":
        _switch_attention(model)
    if "compile" in request.engine.options:
        # Past its limit, dynamo would fall back to eager mode, and the report would vouch for the wrong path.
        torch._dynamo.config.recompile_limit = MOST_COMPILATIONS
        torch._dynamo.config.fail_on_recompile_limit_hit = True
        model.forward = torch.compile(model.forward, dynamic=True)
    shift = POSITION_SHIFT if request.reordering == "shifted" and positions_are_relative(model) else 0
    steady_frequencies(model, POSITION_SHIFT if request.reordering == "shifted" and not shift else 0)
    if request.engine == TORCH:
        widen_products(model)
    runner = adopt(model, shift, keeps_cache=stream is None)
    if "compile" in request.engine.options:
        runner.some_rows = None
    if runner.some_rows:
        runner.chunks = partial(logit_chunks, model, runner.logits)
    runner.together = stream.together if stream else None
    runner.eager = "compile" not in request.engine.options and stream is None
    if request.reordering == "shifted":
        runner.around = partial(in_rows, model)
    if not request.engine.options and request.dtype == "float32":
        if not request.reordering and Choices.made_by(model):
            choices = Choices(model)
            runner.around, runner.router_margins = lambda: choices, choices.margins
        if runner.logits and (last := model.get_output_embeddings()) is not None:
            head = Head(last, runner.logits)
            runner.head, runner.hidden_states = head, head.hidden_states
    return runner


def load_model(request: Load, stream: Stream | None = None) -> Any:
    use_true_float32()
    checkpoint = request.checkpoint
    loader = loader_of(checkpoint)
    options: dict[str, Any] = {
        "dtype": torch.float64 if request.reordering == "float64" else getattr(torch, request.dtype),
        "attn_implementation": next((each for each in request.engine.options if each in ATTENTIONS), None),
        "trust_remote_code": checkpoint.trust_remote_code,
    }
    if request.reordering == "float64":
        options["experts_implementation"] = "eager"  # the grouped product of a mixture of experts has no float64
    source: Any = checkpoint.base or checkpoint.folder
    own, weights = own_weights(checkpoint), request.weights
    if checkpoint.mlx_quantized and weights.source is None:
        raise ParityError(f'"{checkpoint.name}" is quantized for MLX, and torch cannot run it; use the mlx engine')
    if checkpoint.foreign:
        like, source = skeleton(checkpoint), None
        loader = type(like)
        options |= {"config": like.config, "state_dict": unread_tensors(own, partial(skeleton, checkpoint))}
    elif checkpoint.dequantizes and (request.engine == TORCH or stream):
        options["config"] = _config(checkpoint)
        options["config"].quantization_config["dequantize"] = True
    with stream.deferring() if stream else nullcontext(), on_one_thread(options.get("state_dict", {})):
        model, found = loader.from_pretrained(source, output_loading_info=True, **options)
    missing = sorted(name for name in found["missing_keys"] if source or role_of(name, checkpoint.config) == "text")
    if missing and checkpoint.foreign:
        raise WeightMismatchError(WeightMismatch(f"it has no {missing[0]}"))
    if missing:
        raise ParityError(
            f'"{checkpoint.name}" lacks {len(missing)} of the tensors of a {type(model).__name__}, such as '
            f"{missing[0]}, and transformers would fill them at random; use a complete checkpoint"
        )
    if checkpoint.base:
        add_adapter(model, checkpoint)
    others = Weights() if own.source and weights.fingerprint in ("", own.fingerprint) else weights
    replacement = Replacement(others, unread_tensors(others, partial(skeleton, checkpoint)))
    if "merged" in request.engine.options:
        merge_adapter(model, checkpoint)
    elif checkpoint.base and others.source and not any("lora_" in name for name in replacement.tensors):
        merge_adapter(model, checkpoint, unwrap=True)
    if stream:
        stream.begin(replacement)
    else:
        replacement.apply(model)
    if weights.rounds_activations:
        assert isinstance(weights.source, Path)
        round_activations(model, weights.source)
    return model


def _config(checkpoint: Checkpoint) -> Any:
    return transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=checkpoint.trust_remote_code)


def loader_of(checkpoint: Checkpoint) -> Any:
    """Some multimodal models have no class for their text alone. They run whole, and are given only text."""
    kind = checkpoint.config.get("model_type")
    wrapper = (
        kind in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and kind not in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    )
    is_wrapper = wrapper and checkpoint.task == "causal"
    return transformers.AutoModelForImageTextToText if is_wrapper else getattr(transformers, LOADERS[checkpoint.task])


def skeleton(checkpoint: Checkpoint) -> Any:
    """The plain model with no weights."""
    config = _config(checkpoint)
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
    with torch.device("meta"):
        return loader_of(checkpoint).from_config(config, trust_remote_code=checkpoint.trust_remote_code)


def _switch_attention(model: Any) -> None:
    if model.config._attn_implementation != "eager":
        model.set_attn_implementation("eager")


def positions_are_relative(model: Any) -> bool:
    """Under RoPE a shift of all positions changes only the rounding, unless the frequencies depend on the length."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None)
    takes_positions = "position_ids" in inspect.signature(model.forward).parameters
    return bool(rope) and takes_positions and not any(kind in str(rope) for kind in ("dynamic", "longrope"))


def adopt(model: Any, position_shift: int = 0, keeps_cache: bool = True) -> Runner:
    """Drive a transformers model through its own `forward` and `generate`, or any module from ids to logits."""
    runner = describe(model)
    device, by_name = _device(model), hasattr(model, "can_generate") or _takes(model, "input_ids", "attention_mask")

    @torch.no_grad()
    def logits(ids: list[int], token_type_ids: list[int] | None = None, **extra: Any) -> Any:
        tokens = torch.tensor([ids], device=device)
        if position_shift:
            extra["position_ids"] = torch.arange(len(ids), device=device)[None] + position_shift
        if token_type_ids:
            extra["token_type_ids"] = torch.tensor([token_type_ids], device=device)
        # Some models take another path for one token with a cache, and such a cache costs nothing.
        if not keeps_cache and len(ids) > 1 and getattr(model.config.get_text_config(), "use_cache", False):
            extra["use_cache"] = False
        output = (
            model(input_ids=tokens, attention_mask=torch.ones_like(tokens), **extra)
            if by_name
            else model(tokens, **extra)
        )
        return _logits_in(output)

    runner.logits, runner.takes_segments = (
        logits,
        takes_segments(model.forward) and (by_name or not hasattr(model, "_orig_mod")),
    )
    if by_name:
        runner.padded = partial(_padded, model, runner.takes_segments)
    if hasattr(model, "can_generate") and "logits_to_keep" in inspect.signature(model.forward).parameters:
        runner.some_rows = lambda ids, rows: logits(ids, logits_to_keep=_to_keep(rows, len(ids), device))
    if hasattr(model, "can_generate") and model.can_generate():
        runner.generate = lambda prompts, sampling: generate(model, prompts, sampling)
        runner.driven, runner.framework, runner.order, runner.features = model, "torch", ORDER, FEATURES
        if hasattr(model, "_orig_mod"):
            runner.notes += (UNCOMPILED_DECODING,)
    return runner


def _to_keep(rows: Sequence[int], length: int, device: Any) -> Any:
    """The last rows are given as a count, which is all that some models take."""
    return len(rows) if list(rows) == [*range(length - len(rows), length)] else torch.tensor(rows, device=device)


def _logits_in(output: Any) -> Any:
    return output.logits if hasattr(output, "logits") else output if torch.is_tensor(output) else output[0]


@torch.no_grad()
def _padded(model: Any, takes_segments: bool, ids: list[list[int]], segments: list[list[int]], pad: int) -> Any:
    """On the right, as a tokenizer pads for an encoder."""
    width = max(map(len, ids))

    def filled(rows: list[list[int]], value: int) -> Any:
        return torch.tensor([row + [value] * (width - len(row)) for row in rows], device=_device(model))

    more = {"token_type_ids": filled(segments, 0)} if takes_segments and any(segments) else {}
    return _logits_in(
        model(input_ids=filled(ids, pad), attention_mask=filled([[1] * len(row) for row in ids], 0), **more)
    )


def _takes(model: Any, *names: str) -> bool:
    try:
        inspect.signature(getattr(model, "_orig_mod", model).forward).bind(**dict.fromkeys(names))
    except TypeError:
        return False
    return True


def describe(model: Any) -> Runner:
    """What can be read from the parameters of any torch module."""
    device = _device(model)
    return Runner(
        model=model,
        kernel_calls=getattr(model, "kernel_calls", None),
        weights=lambda shapes: torch_weights.dequantized(model, shapes),
        synchronize=torch.accelerator.synchronize if device.type != "cpu" else lambda: None,
        precision=_precision(model, device),
        quantized=torch_weights.is_quantized(model),
        device=device_name(device),
        notes=(DROPOUT,) if any(map(_drops_out, model.modules())) else (),
    )


def _drops_out(module: Any) -> bool:
    return isinstance(module, torch.nn.Dropout) and module.training and module.p > 0


def layer_stack(model: Any, skip: Callable[[str], object] = lambda path: False) -> tuple[str, list[Any]]:
    """The path and the members of the list of modules that holds the most parameters, but for the paths to skip."""
    lists = [(path, module) for path, module in model.named_modules() if isinstance(module, torch.nn.ModuleList)]
    path, stack = max((each for each in lists if not skip(each[0])), key=lambda entry: size(entry[1]), default=("", []))
    return path, list(stack)


def size(model: Any) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _device(model: Any) -> Any:
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))


def _precision(model: Any, device: Any) -> Precision | None:
    dtypes = {str(parameter.dtype).removeprefix("torch.") for parameter in model.parameters()}

    def product(first: Array, second: Array) -> Any:
        return torch.nn.functional.linear(*(torch.from_numpy(each).to(device) for each in (first, second)))

    if dtypes == {"float32"} and not multiplies_in_float32(product):
        dtypes.add("float16")  # TF32 keeps as many digits as float16
    return coarsest(dtypes)


@contextmanager
def _seeded(sampling: Sampling, device: Any) -> Iterator[dict[str, Any]]:
    """The options that choose tokens. transformers draws from torch's global generator, which is put back after."""
    options = {name: getattr(sampling, name) for name in sampling.active & FEATURES}
    if sampling.temperature == 0:
        yield options | {"do_sample": False, "min_p": None}
        return
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        torch.manual_seed(sampling.seed)
        yield options | {"do_sample": True, **{name: getattr(sampling, name) for name in ORDER[:3]}}


@torch.no_grad()
def generate(model: Any, prompts: list[list[int]], sampling: Sampling, **options: Any) -> list[Generation]:
    """Through the model's own `generate`, which gets the options too."""
    width, device = max(map(len, prompts)), _device(model)
    pad = sampling.stop_ids[0] if sampling.stop_ids else 0
    # transformers' repetition penalty counts the padding too, so that is then a token which the row has anyway.
    padded = [[pad if sampling.repetition_penalty == 1 else ids[0]] * (width - len(ids)) + ids for ids in prompts]
    with _seeded(sampling, device) as choice:
        output = model.generate(
            input_ids=torch.tensor(padded, device=device),
            attention_mask=torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts], device=device),
            max_new_tokens=sampling.max_tokens,
            eos_token_id=list(sampling.stop_ids) or None,
            pad_token_id=pad,
            return_dict_in_generate=True,
            output_logits=True,
            **PLAIN_CHOICE | choice | options,
        )
    steps = getattr(output, "logits", None)
    generations = []
    for row, tokens in enumerate(getattr(output, "sequences", output)[:, width:].tolist()):
        stop = next((index for index, token in enumerate(tokens) if token in sampling.stop_ids), len(tokens))
        # A finished row of a batch is filled with padding. Any other token after a stop is a fault, and is kept.
        if len(prompts) > 1 and set(tokens[stop + 1 :]) <= {pad}:
            tokens = tokens[: stop + 1]
        logits = torch.stack([step[row] for step in steps])[: len(tokens)] if steps else None
        generations.append(Generation(tokens, logits=logits))
    return generations
