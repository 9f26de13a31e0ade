"""The manifest, the proofs and the binding, as parity or other tooling writes them."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, PrivateAttr, ValidationError

from parity_lib.common.documents import parse_json, read_bytes
from parity_lib.common.errors import ParityError, explain
from parity_lib.serving.files import refuse_escape

MOST_BYTES = 32 * 2**20
TEXT_ONLY, WITH_MTP = "text-only-no-vision", "text-only-no-vision-with-mtp"
TENSTORRENT = "tenstorrent"


class Record(BaseModel):
    model_config = ConfigDict(strict=True)
    FORMAT: ClassVar[str]

    format: Any = None
    """parity's. Other tooling has its own, or none."""
    _sha256: str = PrivateAttr("")

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read once, so that the digest is of the very bytes that were parsed."""
        data = read_bytes(path, MOST_BYTES)
        try:
            record = cls.model_validate(parse_json(data, path))
        except ValidationError as error:
            raise ParityError(f"{path} is not valid: {explain(error)}") from None
        if str(record.format).startswith("parity-") and not record.is_ours:
            raise ParityError(f'{path} has the format "{record.format}"; this version of parity reads "{cls.FORMAT}"')
        record._sha256 = hashlib.sha256(data).hexdigest()
        return record

    @property
    def is_ours(self) -> bool:
        return self.format == self.FORMAT

    @property
    def sha256(self) -> str:
        return self._sha256 or hashlib.sha256(self.to_bytes()).hexdigest()

    def to_bytes(self) -> bytes:
        return f"{json.dumps(self.model_dump(exclude_unset=True) | {'format': self.FORMAT}, indent=1)}\n".encode()


class Manifest(Record):
    FORMAT = "parity-manifest/1"

    scope: Any = None
    precision: Any
    mtp: dict[str, Any] = {}
    source: Any = None
    gguf: str | None = None
    """The file that llama.cpp is given."""
    files: Any = None

    def digests(self, where: str) -> dict[str, str] | None:
        """None if it has none. Other tooling may list its files in some other way."""
        entries = list(self.files) if isinstance(self.files, dict | list) else []
        for entry in (*entries, self.gguf):
            for name in map(entry.get, ("path", "name", "file")) if isinstance(entry, dict) else [entry]:
                if isinstance(name, str):
                    refuse_escape(name, where)
        listed = self.files.items() if isinstance(self.files, dict) else ()
        found = {name: str(each.get("sha256") if isinstance(each, dict) else each) for name, each in listed}
        return found if found and all(re.fullmatch("[0-9a-f]{64}", each) for each in found.values()) else None


class Proof(Record):
    FORMAT = "parity-proof/1"

    runtime: Any = None
    exact_logits_equal: Any = None
    tokens_compared: Any = 0
    manifest_sha256: Any = None
    precision: Any = None
    runtime_environment: dict[str, str | int | float | bool] = {}
    runtime_sources: Any = None
    max_model_len: Any = None
    launch_options: Any = {}
    device: Any = None
    device_observed: Any = False
    """Whether `device` is the kind that the runtime was seen to have. If not, it is the parameter of that name."""
    fixed_context: Any = False
    """Whether the runtime chooses the model's RoPE factors by the context that it is launched with."""
    trust_remote_code: Any = False
    budget: Any = None
    verdict: Any = None
    sentence: Any = None
    workload: Any = None


class Binding(Record):
    FORMAT = "parity-binding/1"

    runtime: str
    """Stands for that of a proof which names none."""
    files: dict[str, str]
