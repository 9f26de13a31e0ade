"""Show where mlx-lm and transformers differ on an architecture, and that the listed changes remove the difference.

    python examples/mlx_lm_findings/confirm.py ARCHITECTURE

parity only builds the miniature. The rest is the two libraries and a subtraction, in float32. The changes are made to
the source as it is imported, so nothing that is installed is altered.
"""

import importlib.machinery
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import yaml

Finding = dict[str, Any]
ROUNDING, CLEAR = 3e-4, 5
"""Rounding moves a logit by less than the first. A fault moves one this many times as far as rounding did."""
PROMPTS = [np.random.default_rng(length).integers(4, 768, length).tolist() for length in (7, 19, 60, 200)]
STEPS = 4
QUIET = 2**-7


def findings(architecture: str | None = None) -> dict[str, Finding]:
    listed = yaml.safe_load(Path(__file__).with_name("findings.yaml").read_text())
    return {name: each for name, each in listed.items() if architecture in (None, *each["architectures"])}


def change_on_import(changes: list[dict[str, str]]) -> None:
    loader, usual = importlib.machinery.SourceFileLoader, importlib.machinery.SourceFileLoader.get_code

    def get_code(self: Any, name: str) -> Any:
        own = [each for each in changes if self.path.endswith(f"/{each['file']}")]
        if not own:
            return usual(self, name)
        source = Path(self.path).read_text()
        for each in own:
            if each["old"] not in source:
                sys.exit(f"{each['file']} no longer has {each['old']!r}")
            source = source.replace(each["old"], each["new"])
        return compile(source, self.path, "exec")

    loader.get_code = get_code  # type: ignore[method-assign]


def load_port(model: str, dtype: str) -> Any:
    import mlx.core as mx
    from mlx_lm.utils import load_model

    port = load_model(Path(model))[0]
    port.set_dtype(getattr(mx, dtype))
    return port


def mended(model: str, dtype: str) -> Any:
    """A candidate for parity: mlx-lm with every change."""
    change_on_import([change for each in findings().values() for change in each["changes"]])
    return load_port(model, dtype)


def distances(folder: str) -> dict[str, float | str]:
    """The largest difference of a logit in each way of running, or the name of the exception."""
    import mlx.core as mx
    import torch
    import transformers
    from mlx_lm.generate import BatchGenerator, generate_step

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config, port = transformers.AutoConfig.from_pretrained(folder), load_port(folder, "float32")
    if hasattr(config, "quantization_config"):
        config.quantization_config["dequantize"] = True
    reference = getattr(transformers, config.architectures[0]).from_pretrained(folder, config=config).float()

    @torch.no_grad()
    def distance(ids: list[int], logits: Any) -> float:
        expected = reference(input_ids=torch.tensor([ids])).logits[0, -len(logits) :].numpy()
        return float(np.abs(np.array(logits) - expected).max())

    def keep_in(rows: list[Any]) -> Callable[[Any, Any], Any]:
        return lambda _, logits: rows.append(logits) or logits  # type: ignore[func-returns-value]

    def alone(ids: list[int]) -> float:
        rows: list[Any] = []
        steps = generate_step(mx.array(ids), port, max_tokens=STEPS, logits_processors=[keep_in(rows)])
        return distance(ids + [token for token, _ in steps][:-1], mx.concatenate(rows[:STEPS]))

    def together() -> float:
        batch, rows = BatchGenerator(port), [list[Any]() for _ in PROMPTS]
        ids = batch.insert(PROMPTS, [STEPS] * len(PROMPTS), logits_processors=[[keep_in(each)] for each in rows])
        texts = {uid: list(prompt) for uid, prompt in zip(ids, PROMPTS, strict=True)}
        while responses := batch.next_generated():
            for response in responses:
                texts[response.uid].append(response.token)
        return max(distance(texts[uid][:-1], mx.concatenate(own[:STEPS])) for uid, own in zip(ids, rows, strict=True))

    ways = {
        "prefill": lambda: max(distance(ids, port(mx.array([ids]))[0]) for ids in PROMPTS),
        "decoding": lambda: max(map(alone, PROMPTS)),
        "batch": together,
    }
    found: dict[str, float | str] = {}
    for name, way in ways.items():
        try:
            found[name] = way()
        except Exception as error:
            print(f"{name}: {type(error).__name__}: {error}", file=sys.stderr)
            found[name] = type(error).__name__
    return found


def prepare(architecture: str, folder: Path, own: dict[str, Finding]) -> None:
    """Stored in float32, so that no loader rounds. An epsilon shows once the tensors before its norm are small."""
    from safetensors.torch import load, save_file

    import parity_lib

    file = parity_lib.miniature(architecture, folder) / "model.safetensors"
    tensors, quiet = load(file.read_bytes()), [each["quiet"] for each in own.values() if "quiet" in each]
    for name, tensor in tensors.items():
        if tensor.is_floating_point():
            tensors[name] = tensor.float() * (QUIET if any(re.search(each, name) for each in quiet) else 1)
    save_file(tensors, file, {"format": "pt"})


def confirm(architecture: str) -> bool:
    """Whether the changes together leave only rounding, and none of them can be left out."""
    own = findings(architecture)
    trials = {"as released": [], "with every change": list(own)}
    trials |= {f"with all but {name}": [each for each in own if each != name] for name in own if len(own) > 1}
    worst = {}
    with tempfile.TemporaryDirectory() as folder:
        prepare(architecture, Path(folder), own)
        for trial, names in trials.items():
            command = [sys.executable, __file__, "--measure", folder, *names]
            found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
            worst[trial] = max(
                each if isinstance(each, float) and np.isfinite(each) else np.inf for each in found.values()
            )
            figures = (f"{way} {each if isinstance(each, str) else format(each, '.1e')}" for way, each in found.items())
            print(f"{trial:<44}{', '.join(figures)}", flush=True)
    left = worst.pop("with every change")
    return left < ROUNDING and min(worst.values()) > CLEAR * left


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        change_on_import([change for name in sys.argv[3:] for change in findings()[name]["changes"]])
        print(json.dumps(distances(sys.argv[2])))
    elif len(sys.argv) == 2:
        confirmed = confirm(sys.argv[1])
        print("confirmed" if confirmed else "not confirmed")
        sys.exit(not confirmed)
    else:
        sys.exit(__doc__)
