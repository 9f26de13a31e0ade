"""Write a proof on a pass, and take back one that a later run no longer supports."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from parity_lib.common.digests import forget_digests
from parity_lib.common.errors import ParityError
from parity_lib.common.folders import publishing_lock
from parity_lib.core.checks.result import Result
from parity_lib.runtime.weights.diffs import LOSSLESS
from parity_lib.serving import variables
from parity_lib.serving.devices import device_kind
from parity_lib.serving.files import MANIFEST, PROOFS, Pins, differences, write_record
from parity_lib.serving.records import TEXT_ONLY, WITH_MTP, Manifest, Proof, Record
from parity_lib.techniques.checkpoint.evidence import CONVERSION
from parity_lib.techniques.checkpoint.parameters import CheckpointParameters

Kind = TypeVar("Kind", bound=Record)


def _own(kind: type[Kind], path: Path) -> Kind | None:
    """None if there is no such file."""
    if not os.path.lexists(path):
        return None
    try:
        if (record := kind.read(path)).is_ours:
            return record
    except ParityError:
        pass
    raise ParityError(
        f'"{path}" is in the way, and is not as parity writes it; move it, or use `parity bind` to keep the proof '
        "of other tooling"
    )


@contextmanager
def _records(folder: Path) -> Iterator[dict[bool, Proof]]:
    """The proofs by MTP mode, under a lock. Afterwards none is left without its manifest, nor a manifest alone."""
    with publishing_lock():
        _own(Manifest, folder / MANIFEST)
        yield {mtp: proof for mtp, name in PROOFS.items() if (proof := _own(Proof, folder / name))}
        manifest = _own(Manifest, folder / MANIFEST)
        for name in PROOFS.values():
            if (proof := _own(Proof, folder / name)) and not (manifest and proof.manifest_sha256 == manifest.sha256):
                (folder / name).unlink()
        if manifest and not any((folder / name).exists() for name in PROOFS.values()):
            (folder / MANIFEST).unlink()


def claim_records(pins: Pins) -> None:
    """Before the work: refuse a folder that could not take a proof, and clear away a proof of other files."""
    if not os.access(pins.folder, os.W_OK):
        raise ParityError(f'a proof goes into its checkpoint\'s folder, and "{pins.folder}" cannot be written to')
    with _records(pins.folder):
        manifest = _own(Manifest, pins.folder / MANIFEST)
        if manifest and manifest.files != pins.digests:
            (pins.folder / MANIFEST).unlink()


def withdraw(folder: Path, runtime: str, precision: str, mtp: bool) -> None:
    """A run that did not pass leaves no proof of what it tried. One with MTP on falls with the plain one."""
    with _records(folder) as proofs:
        for mode, proof in proofs.items():
            if (proof.runtime, proof.precision) == (runtime, precision) and (mode or not mtp):
                (folder / PROOFS[mode]).unlink()


def grant(pins: Pins, result: Result, tuning: dict[str, str], gguf: str | None, fixed_context: bool) -> Proof | None:
    """Return the proof that this one replaces, if that was of something else."""
    evidence, conversion = result.evidence, CONVERSION.of(result.evidence)
    if not (result.passed and conversion and conversion.reload and conversion.files == pins.digests):
        raise ParityError(f'this result is not a pass for the files of "{pins.folder}", so it proves nothing of them')
    forget_digests()
    if touched := pins.touched() or differences(pins.digests, Pins.of(pins.folder).digests):
        raise ParityError(f'"{pins.folder}" gets no proof: during the run, {touched}; run it again')
    head, mtp = conversion.mtp, CheckpointParameters.of(evidence.settings).draft == "mtp"
    storage = "lossless" if all(each.fate in LOSSLESS for each in head) else "lossy"
    manifest = Manifest(
        scope=WITH_MTP if head else TEXT_ONLY,
        precision=evidence.settings.dtype,
        mtp={
            "enabled": bool(head),
            "num_speculative_tokens": int(bool(head)),
            "source_tensor_count": len(head),
            "storage": storage if head else "none",
        },
        source={name: evidence.reference.fingerprints[name] for name in ("weights", "tokenizer")},
        gguf=gguf,
        files=pins.digests,
    )
    asked = evidence.settings.device
    device = device_kind(conversion.runtime, tuning, on_cpu=asked == "cpu")
    proof = Proof(
        runtime=conversion.runtime,
        exact_logits_equal=not conversion.reload.unequal,
        tokens_compared=conversion.reload.tokens,
        manifest_sha256=manifest.sha256,
        precision=manifest.precision,
        runtime_environment={variables.MTP_MODE: str(int(mtp)), **tuning},
        runtime_sources=conversion.build,
        max_model_len=CheckpointParameters.of(evidence.settings).max_model_len,
        launch_options=CheckpointParameters.of(evidence.settings).launch_options or {},
        device=device or asked,
        device_observed=device is not None,
        fixed_context=fixed_context,
        trust_remote_code=evidence.settings.trust_remote_code,
        budget=evidence.settings.budget,
        verdict=result.verdict,
        sentence=result.sentence,
        workload=evidence.inputs.fingerprints["workload"],
    )
    with _records(pins.folder) as earlier:
        write_record(pins.folder, MANIFEST, manifest.to_bytes())
        write_record(pins.folder, PROOFS[mtp], proof.to_bytes())
    lost = (each for mode, each in earlier.items() if mode == mtp or each.manifest_sha256 != manifest.sha256)
    return next(
        (each for each in lost if (each.runtime, each.manifest_sha256) != (proof.runtime, manifest.sha256)), None
    )
