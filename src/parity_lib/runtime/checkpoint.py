"""Find a model's files, and read what they say about it."""

import json
import re
import warnings
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from tqdm import tqdm

from parity_lib.common.digests import digest_files
from parity_lib.common.errors import ParityError, needs_extra, require_modules
from parity_lib.common.fingerprints import fingerprint_value
from parity_lib.common.precision import Precision
from parity_lib.core.engines import EngineSpec
from parity_lib.core.evidence.inputs import Task
from parity_lib.core.plugins import engines
from parity_lib.runtime.adapters import ADAPTER_CONFIG, base_of, joined
from parity_lib.runtime.roles import role_of

TOKENIZER_FILES = (
    "tokenizer*", "special_tokens_map.json", "added_tokens.json", "chat_template.*", "vocab.*", "merges.txt",
    "*.model", "*.tiktoken", "tokenizer/*",
)  # fmt: skip
WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin")
LAYA_CONFIG = "rl_agent_config.json"
LAYA_FILES = (LAYA_CONFIG, "model.safetensors", "tokenizer/*", "encoder/*")
CONFIG_FILES = (
    "config.json",
    "generation_config.json",
    "*.index.json",
    "*.py",
    ADAPTER_CONFIG,
    "adapter_model.bin",
    LAYA_CONFIG,
    "encoder/config.json",
)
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
    """As the user gave it, with the subfolder after it."""
    folder: Path
    trust_remote_code: bool = False
    base: Path | None = None
    """For an adapter, its base. `folder` then has the files of both."""

    @cached_property
    def config(self) -> dict[str, Any]:
        name = LAYA_CONFIG if self.is_laya else "config.json"
        try:
            return json.loads((self.folder / name).read_text(encoding="utf-8"))
        except FileNotFoundError:
            bundled = sorted(path.parent.name for path in self.folder.glob(f"*/{LAYA_CONFIG}"))
            hint = f"; set subfolder to one of {', '.join(bundled)}" if bundled else ""
            raise ParityError(f'"{self.name}" has no config.json, so it is not a checkpoint{hint}') from None
        except ValueError as error:
            raise ParityError(f'the {name} of "{self.name}" is not JSON: {error}') from None

    @property
    def commit(self) -> str | None:
        """Of a hub model: the hub's cache names a folder after it."""
        found = re.search(r"/snapshots/([0-9a-f]{40})(/|$)", self.folder.as_posix())
        return found[1] if found else None

    @property
    def is_laya(self) -> bool:
        return (self.folder / LAYA_CONFIG).is_file()

    @property
    def stock_engine(self) -> EngineSpec:
        """The library that defines this model, with nothing switched on."""
        return LAYA if self.is_laya else TORCH

    @property
    def has_adapter(self) -> bool:
        return (self.folder / ADAPTER_CONFIG).is_file()

    def on(self, base: "Checkpoint") -> "Checkpoint":
        """This adapter on its base."""
        return replace(self, folder=joined(self.folder, base.folder), base=base.folder)

    def require_engine(self, engine: EngineSpec) -> None:
        if engine.kind == "laya" and not self.is_laya:
            raise ParityError(f'"{self.name}" has no {LAYA_CONFIG}, so the laya engine cannot run it')
        if engine.kind in engines().keys() - {"laya"} and self.is_laya:
            raise ParityError(
                f'"{self.name}" is a laya checkpoint, and {engine.name} cannot run it; use the laya engine'
            )

    @property
    def task(self) -> Task:
        if self.is_laya:
            return "decision"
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
    def dequantizes(self) -> bool:
        """Whether it is quantized in a format that transformers can turn into floats as it loads."""
        return (self.config.get("quantization_config") or {}).get("quant_method") in ("fp8", "mxfp4")

    @property
    def has_tokenizer(self) -> bool:
        return bool(self.files(TOKENIZER_FILES))

    def fingerprint(self) -> str:
        """Of the weights and all that decides how they load."""
        return fingerprint_value(digest_files(self.folder, self.files(WEIGHT_FILES + CONFIG_FILES)))

    def tokenizer_fingerprint(self) -> str:
        return fingerprint_value(digest_files(self.folder, self.files(TOKENIZER_FILES)))

    def tensors(self) -> dict[str, tuple[str, list[int]]]:
        """The format and the shape of each, from the files' headers."""
        found: dict[str, tuple[str, list[int]]] = {}
        for path in self.files(["*.safetensors"]):
            try:
                with safe_open(path, "np") as file:
                    views = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
                    found |= {name: (view.get_dtype(), view.get_shape()) for name, view in views.items()}
            except SafetensorError as error:
                raise ParityError(f'{path.name} of "{self.name}" is damaged: {error}') from None
        return found

    def storage(self) -> tuple[Precision | None, list[str]]:
        """The format of most tensors and, if that is narrower, the names of those in float32."""
        formats = {
            name: STORED_AS[dtype]
            for name, (dtype, _) in self.tensors().items()
            if dtype in STORED_AS and role_of(name, self.config) != "mtp"  # an export leaves that head as it was
        }
        usual = Counter(formats.values()).most_common(1)[0][0] if formats else None
        return usual, sorted(name for name, stored in formats.items() if stored == "float32" != usual)

    def files(self, patterns: Any) -> list[Path]:
        return sorted({path for pattern in patterns for path in self.folder.glob(pattern) if path.is_file()})


def find_checkpoint(name: str, trust_remote_code: bool = False, subfolder: str | None = None) -> Checkpoint:
    """A folder as it is, or a hub model after its download. `org/name@revision` names a branch, tag or commit."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        if folder.exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w./-]*)?", name):
            raise ParityError(f'model "{name}" is neither a folder nor the name of a hub model')
        folder = _download(name, trust_remote_code, subfolder)
    if subfolder is not None:
        if not (folder / subfolder / LAYA_CONFIG).is_file():
            raise ParityError(f'"{name}" has no laya checkpoint in a subfolder "{subfolder}"')
        name, folder = f"{name.rstrip('/')}/{subfolder}", folder / subfolder
    checkpoint = Checkpoint(name, folder.resolve(), trust_remote_code)
    if base := base_of(folder):
        require_modules(f'the adapter "{name}"', ["peft"], "peft")
        checkpoint = checkpoint.on(find_checkpoint(base, trust_remote_code))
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


def hub_name(name: str) -> dict[str, Any]:
    """As the hub's library takes it."""
    repository, _, revision = name.partition("@")
    return {"repo_id": repository, "revision": revision or None}


@cache
def _download(name: str, with_code: bool, subfolder: str | None) -> Path:
    """Asked once a process, so that every step of a run has the same revision."""
    try:
        with warnings.catch_warnings(action="ignore"):  # in a notebook, it asks for the widgets that are not wanted
            from huggingface_hub import snapshot_download
    except ImportError:
        raise needs_extra("a hub model needs an engine", "torch") from None

    download = partial(snapshot_download, **hub_name(name), tqdm_class=_SlowDownloads)

    def fetch(*weights: str) -> Path:
        patterns = [*weights, *TOKENIZER_FILES, *(file for file in CONFIG_FILES if with_code or file != "*.py")]
        return Path(download(allow_patterns=patterns, ignore_patterns=["*/*", "consolidated*"]))

    def fetch_laya(prefix: str) -> Path:
        return Path(download(allow_patterns=[prefix + file for file in LAYA_FILES]))

    try:
        if subfolder is not None:
            return fetch_laya(f"{subfolder}/")
        if (described := Checkpoint(name, fetch())).is_laya:
            return fetch_laya("")
        if base_of(described.folder) is None:
            _ = described.task  # a model that parity cannot check is refused before its weights are fetched
        folder = fetch(WEIGHT_FILES[0])
        return folder if any(folder.glob(WEIGHT_FILES[0])) else fetch(WEIGHT_FILES[1])
    except ParityError:
        raise
    except Exception as error:
        reason = str(error).strip().split("\n")[0].split(" (Request ID")[0]
        raise ParityError(
            f'model "{name}" is not a folder, and the hub did not give it ({reason}); '
            "check the spelling, log in if the model is private, or give a folder as model"
        ) from None


TORCH = EngineSpec("torch", "torch")


MLX = EngineSpec("mlx", "mlx")


LAYA = EngineSpec("laya", "laya")
