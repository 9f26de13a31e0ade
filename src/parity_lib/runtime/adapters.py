"""A PEFT adapter on its base, as one folder."""

from contextlib import suppress
from pathlib import Path

from parity_lib.common.documents import read_json
from parity_lib.common.errors import ParityError
from parity_lib.common.fingerprints import fingerprint_value
from parity_lib.common.folders import cache_folder

ADAPTER_CONFIG = "adapter_config.json"


def base_of(folder: Path) -> str | None:
    """The name of the model that this folder is an adapter for, if it is one."""
    has_base = any(any(folder.glob(pattern)) for pattern in ("model*.safetensors", "pytorch_model*.bin"))
    if has_base or not (folder / ADAPTER_CONFIG).is_file():
        return None
    config = read_json(folder / ADAPTER_CONFIG)
    if not isinstance(config, dict) or not config.get("base_model_name_or_path"):
        raise ParityError(f"{folder / ADAPTER_CONFIG} names no base_model_name_or_path; add it")
    revision = config.get("revision")
    return f"{config['base_model_name_or_path']}{f'@{revision}' if revision else ''}"


def joined(adapter: Path, base: Path) -> Path:
    """Links to the files of both, which transformers loads as the adapted model. The adapter's tokenizer wins."""
    files = {path.name: path for folder in (base, adapter) for path in folder.iterdir() if path.is_file()}
    folder = cache_folder() / "adapters" / fingerprint_value(sorted(map(str, files.values())))
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name, path in files.items():
        with suppress(FileExistsError):
            (folder / name).symlink_to(path)
    return folder
