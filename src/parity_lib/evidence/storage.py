"""Records on disk: a JSON file, and beside it a safetensors file with the arrays that it names."""

import hashlib
import json
import math
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from parity_lib.arrays import Array
from parity_lib.engines.spec import RECORDING_FILE
from parity_lib.errors import ParityError, explain
from parity_lib.evidence.records import Evidence, Recording

Record = TypeVar("Record", bound=BaseModel)

EVIDENCE_FILE = "evidence.json"
ARRAYS_FILE = "arrays.safetensors"
TIMINGS_FILE = "timings.json"


def evidence_files(evidence: Evidence) -> dict[str, bytes]:
    """Timings get a file of their own, since they alone change when a run is repeated."""
    fields = evidence.model_dump()
    timings = json.dumps(fields.pop("timings")).encode()
    return _files(EVIDENCE_FILE, fields) | {TIMINGS_FILE: timings}


def recording_files(recording: Recording) -> dict[str, bytes]:
    return _files(RECORDING_FILE, recording.model_dump())


def load_evidence(folder: str | Path) -> Evidence:
    """Read the evidence of the report in this folder."""
    return _load(Evidence, Path(folder) / "evidence" / EVIDENCE_FILE, timings=TIMINGS_FILE)


def load_recording(folder: str | Path) -> Recording:
    return _load(Recording, Path(folder) / RECORDING_FILE)


def _files(name: str, fields: dict[str, Any]) -> dict[str, bytes]:
    arrays: dict[str, Array] = {}
    names: dict[tuple[Any, ...], str] = {}

    def plain(value: Any, where: str) -> Any:
        if isinstance(value, np.ndarray):
            # Equal arrays, such as the reference's under two precisions, are stored once.
            key = names.setdefault((value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()), where)
            arrays[key] = np.ascontiguousarray(value)
            return {"$array": key}
        if isinstance(value, dict):
            return {key: plain(item, f"{where}.{key}".lstrip(".")) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item, f"{where}.{index}") for index, item in enumerate(value)]
        return str(value) if isinstance(value, float) and not math.isfinite(value) else value

    document = plain(fields, "")
    data = save(arrays)
    document["files"] = {ARRAYS_FILE: hashlib.sha256(data).hexdigest()}
    return {ARRAYS_FILE: data, name: json.dumps(document, separators=(",", ":")).encode()}


def _load(kind: type[Record], path: Path, **beside: str) -> Record:
    expected = kind.model_fields["format"].default
    try:
        text = path.read_text(encoding="utf-8")
        header = json.loads(text)
        if header["format"] != expected:
            raise ParityError(f'{path} has the format "{header["format"]}"; this version of parity reads "{expected}"')
        arrays_path = path.with_name(ARRAYS_FILE)
        if hashlib.sha256(arrays_path.read_bytes()).hexdigest() != header["files"][ARRAYS_FILE]:
            raise ParityError(f"{arrays_path} is damaged, or belongs to another run; copy the whole folder again")
        arrays = load_file(arrays_path)
        fields = json.loads(text, object_hook=lambda value: arrays[value["$array"]] if "$array" in value else value)
        fields |= {field: json.loads(path.with_name(name).read_bytes()) for field, name in beside.items()}
        return kind.model_validate(fields)
    except OSError as error:
        raise ParityError(f"cannot read {error.filename}: {error.strerror}") from None
    except ValidationError as error:
        raise ParityError(f"{path} is damaged: {explain(error)}") from None
    except (ValueError, KeyError, TypeError, SafetensorError) as error:
        raise ParityError(f"{path} is damaged: {type(error).__name__}: {error}") from None
