"""Find a model's files, and read what they say about it."""

import json
import re
import warnings
from collections import Counter
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from tqdm import tqdm

from parity_lib.errors import ParityError
from parity_lib.evidence.inputs import Task
from parity_lib.fingerprints import fingerprint_files
from parity_lib.precision import Precision

TOKENIZER_FILES = (
    "tokenizer*", "special_tokens_map.json", "added_tokens.json", "chat_template.*", "vocab.*", "merges.txt",
    "*.model", "*.tiktoken",
)  # fmt: skip
WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin")
CONFIG_FILES = ("config.json", "generation_config.json", "*.index.json", "*.py")
STORED_AS: dict[str, Precision] = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
TASKS: dict[str, Task] = {
    "ForSequenceClassification": "classifier",
    "ForMaskedLM": "masked",
    "ForPreTraining": "masked",
    "ForCausalLM": "causal",
    "LMHeadModel": "causal",
    "ForConditionalGeneration": "causal",
}


@dataclass(frozen=True)
class Checkpoint:
    name: str
    """As the user gave it."""
    folder: Path
    trust_remote_code: bool = False

    @cached_property
    def config(self) -> dict[str, Any]:
        try:
            return json.loads((self.folder / "config.json").read_text(encoding="utf-8"))
        except FileNotFoundError:
            raise ParityError(f'"{self.name}" has no config.json, so it is not a checkpoint') from None
        except ValueError as error:
            raise ParityError(f'the config.json of "{self.name}" is not JSON: {error}') from None

    @property
    def task(self) -> Task:
        architecture = (self.config.get("architectures") or ["model of no stated architecture"])[0]
        for suffix, task in TASKS.items():
            if architecture.endswith(suffix) and (task == "classifier" or not self.config.get("is_encoder_decoder")):
                return task
        raise ParityError(
            f'"{self.name}" is a {architecture}; parity checks causal and masked language models, '
            "and sequence classifiers"
        )

    @property
    def mlx_quantized(self) -> bool:
        return "quantization" in self.config

    @property
    def has_tokenizer(self) -> bool:
        return bool(self._files(TOKENIZER_FILES))

    def fingerprint(self) -> str:
        """Of the weights and all that decides how they load. Contents are hashed each time: dates can lie."""
        return fingerprint_files(self.folder, self._files(WEIGHT_FILES + CONFIG_FILES))

    def tokenizer_fingerprint(self) -> str:
        return fingerprint_files(self.folder, self._files(TOKENIZER_FILES))

    def tensors(self) -> dict[str, tuple[str, list[int]]]:
        """The format and the shape of each, from the files' headers."""
        found: dict[str, tuple[str, list[int]]] = {}
        for path in self._files(["*.safetensors"]):
            try:
                with safe_open(path, "np") as file:
                    views = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
                    found |= {name: (view.get_dtype(), view.get_shape()) for name, view in views.items()}
            except SafetensorError as error:
                raise ParityError(f'{path.name} of "{self.name}" is damaged: {error}') from None
        return found

    def storage(self) -> tuple[Precision | None, list[str]]:
        """The format of most tensors and, if that is narrower, the names of those in float32."""
        formats = {name: STORED_AS[dtype] for name, (dtype, _) in self.tensors().items() if dtype in STORED_AS}
        usual = Counter(formats.values()).most_common(1)[0][0] if formats else None
        return usual, sorted(name for name, stored in formats.items() if stored == "float32" != usual)

    def _files(self, patterns: Any) -> list[Path]:
        return sorted({path for pattern in patterns for path in self.folder.glob(pattern) if path.is_file()})


def find_checkpoint(name: str, trust_remote_code: bool = False) -> Checkpoint:
    """A folder as it is, or a hub model after its download."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        if folder.exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
            raise ParityError(f'model "{name}" is neither a folder nor the name of a hub model')
        folder = _download(name, trust_remote_code)
    checkpoint = Checkpoint(name, folder.resolve(), trust_remote_code)
    _ = checkpoint.config
    return checkpoint


class _SlowDownloads(tqdm):
    """Shows only if there is something to wait for, and as text: a widget would leave its state in a notebook."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options.pop("name", None)
        options.update(delay=2, leave=False, mininterval=1)
        super().__init__(*arguments, **options)

    def display(self, *arguments: Any, **options: Any) -> Any:
        return self.format_dict["elapsed"] > self.delay and super().display(*arguments, **options)


@cache
def _download(name: str, with_code: bool) -> Path:
    """Asked once a process, so that every step of a run has the same revision."""
    try:
        with warnings.catch_warnings(action="ignore"):  # in a notebook, it asks for the widgets that are not wanted
            from huggingface_hub import snapshot_download
    except ImportError:
        raise ParityError("a hub model needs an engine; in a checkout of parity, run: pip install '.[torch]'") from None

    def fetch(weights: str) -> Path:
        patterns = [weights, *TOKENIZER_FILES, *(file for file in CONFIG_FILES if with_code or file != "*.py")]
        ignored = ["*/*", "consolidated*"]
        return Path(
            snapshot_download(name, allow_patterns=patterns, ignore_patterns=ignored, tqdm_class=_SlowDownloads)
        )

    try:
        folder = fetch(WEIGHT_FILES[0])
        return folder if any(folder.glob(WEIGHT_FILES[0])) else fetch(WEIGHT_FILES[1])
    except Exception as error:
        reason = str(error).strip().split("\n")[0].split(" (Request ID")[0]
        raise ParityError(
            f'model "{name}" is not a folder, and the hub did not give it ({reason}); '
            "check the spelling, and log in if the model is private"
        ) from None
