"""A GGUF file as a model of its own: a folder with the config and the tokenizer that transformers reads from it."""

import json
import re
import tempfile
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from parity_lib.common.digests import digest_files
from parity_lib.common.errors import ParityError, require_modules
from parity_lib.common.fingerprints import fingerprint_value
from parity_lib.common.folders import cache_folder
from parity_lib.common.privacy import foreign
from parity_lib.runtime.roles import role_of
from parity_lib.runtime.tensor_files import SAFETENSORS, gguf_parts, read_tensors

GGUF_KEY = "parity_gguf_file"
"""Under this key the folder's config has the file's path."""
GGUF_TENSORS = "gguf.index.json"
CHANGES_THE_OUTPUTS = re.compile("scal|softcap|sliding|clamp|alibi")
ADVICE = "give the model that it was converted from as model, and this file as candidate_model"


def described_by(path: Path) -> Path:
    require_modules(f'the model "{path.name}"', ["torch", "transformers", "gguf"], "torch,gguf")
    if (first := gguf_parts(path)[0]) != path:
        raise ParityError(f'"{path.name}" is a later part of a model; name {first.name}')
    digests = digest_files(path.parent, gguf_parts(path))
    folder = cache_folder() / "gguf" / fingerprint_value([str(path), digests, version("transformers")])
    if not folder.is_dir():
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as parent:
            _describe(path, digests, staged := Path(parent, "model"))
            with suppress(OSError):  # another run was first
                staged.rename(folder)
    return folder


def _describe(path: Path, digests: dict[str, str], folder: Path) -> None:
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    tensors = read_tensors(path)
    if table := next((name for name in tensors if role_of(name, {}) == "buffer"), None):
        raise ParityError(f"{path.name} keeps its RoPE scaling in {table}, which transformers does not read; {ADVICE}")
    if key := _unread_setting(path):
        raise ParityError(f"{path.name} has the setting {key}, which transformers does not read; {ADVICE}")
    try:
        config = transformers.AutoConfig.from_pretrained(path.parent, gguf_file=path.name)
        config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]
        transformers.AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name).save_pretrained(folder)
    except Exception as error:
        raise ParityError(f"transformers cannot read the model in {path.name} ({foreign(error)}); {ADVICE}") from None
    config.update({GGUF_KEY: str(path), "parity_gguf_digests": digests})
    config.save_pretrained(folder)
    codes = {name: code for code, name in SAFETENSORS.items()}
    listed = {name: (codes.get(each.format, each.format), each.shape) for name, each in tensors.items()}
    (folder / GGUF_TENSORS).write_text(json.dumps(listed))


def _unread_setting(path: Path) -> str | None:
    """One that llama.cpp heeds, so that a reference without it would blame a right server and pass a wrong one."""
    from transformers.integrations.ggml import GGUF_CONFIG_MAPPING
    from transformers.integrations.gguf.reader import read_gguf_metadata

    stated = read_gguf_metadata(str(path))[0]
    architecture = stated["general.architecture"]
    known = GGUF_CONFIG_MAPPING.get(architecture) or {}
    own = {key.removeprefix(f"{architecture}."): value for key, value in stated.items() if key.startswith(architecture)}
    unread = (key for key, value in own.items() if value not in (0, 1, "none") and not known.get(key))
    return next(filter(CHANGES_THE_OUTPUTS.search, unread), None)
