"""Admit a checkpoint only on a proof for these very files, this runtime, this precision and this MTP mode."""

import os
from dataclasses import dataclass
from pathlib import Path

from parity_lib.common.digests import forget_digests
from parity_lib.common.errors import ParityError
from parity_lib.serving import variables
from parity_lib.serving.files import BINDING, MANIFEST, PROOFS, Pins, differences, require_self_contained, write_record
from parity_lib.serving.records import TENSTORRENT, Binding, Manifest, Proof

PROVE = "prove it with `parity run checkpoint`"


@dataclass(frozen=True)
class Claim:
    """What the records of a folder say of one mode. They agree with each other; the files are not yet read."""

    folder: Path
    manifest: Manifest
    proof: Proof
    runtime: str
    mtp: bool

    @property
    def variables(self) -> dict[str, str]:
        return {name: str(value) for name, value in self.proof.runtime_environment.items()}


def read_claim(folder: Path, runtime: str | None = None, mtp: bool | None = None) -> Claim:
    """Where `runtime` or `mtp` is None, the folder's proof chooses the one and the runtime the other."""
    manifest = _manifest(folder)
    if runtime is None:
        names = (PROOFS[mode] for mode in (bool(mtp), not mtp) if (folder / PROOFS[mode]).exists())
        runtime = next((_runtime_of(Proof.read(folder / name), folder) for name in names), TENSTORRENT)
    mtp = runtime == TENSTORRENT if mtp is None else mtp
    path, mode = folder / PROOFS[mtp], "on" if mtp else "off"
    if not os.path.lexists(path):
        if (other := folder / PROOFS[not mtp]).exists():
            _require_runtime(Proof.read(other), other, runtime)
        how = (f"{PROVE} -p draft mtp" if mtp else PROVE) if runtime != TENSTORRENT else "prove it in that mode"
        raise ParityError(f'"{folder}" has no {path.name}, so it has no equivalence evidence with MTP {mode}; {how}')
    proof = Proof.read(path)
    if lack := _lack(proof, manifest):
        raise ParityError(f"{path} is not equivalence evidence for this checkpoint: {lack}")
    if proof.runtime_environment.get(variables.MTP_MODE) != str(int(mtp)):
        raise ParityError(f"{path} was made in another MTP mode: it does not show a run with MTP {mode}")
    _require_runtime(proof, path, runtime)
    claim = Claim(folder, manifest, proof, runtime, mtp)
    if runtime in (*variables.FAMILIES, TENSTORRENT):
        variables.refuse_injected(runtime, claim.variables, str(path))
    return claim


def _manifest(folder: Path) -> Manifest:
    if not folder.is_dir():
        raise ParityError(f'"{folder}" is not a folder')
    if not os.path.lexists(folder / MANIFEST):
        raise ParityError(f'"{folder}" has no {MANIFEST}, so nothing shows that it is equivalent; {PROVE}')
    return Manifest.read(folder / MANIFEST)


def _lack(proof: Proof, manifest: Manifest) -> str | None:
    if proof.exact_logits_equal is not True:
        return "exact_logits_equal is not true"
    if type(proof.tokens_compared) not in (int, float) or not proof.tokens_compared >= 1:
        return "tokens_compared is not a number of at least 1"
    if proof.manifest_sha256 != manifest.sha256:
        return f"manifest_sha256 is not the digest of {MANIFEST}, which has changed or is another's"
    if proof.precision != manifest.precision or proof.precision is None:
        return f"it was made for the precision {proof.precision!r}, and the manifest states {manifest.precision!r}"
    if proof.runtime_sources is None:
        return "it has no runtime_sources"
    if proof.verdict in ("different", "inconclusive"):
        return f"its verdict is {proof.verdict}"
    return None


def _runtime_of(proof: Proof, folder: Path) -> str:
    if isinstance(proof.runtime, str):
        return proof.runtime
    return Binding.read(folder / BINDING).runtime if (folder / BINDING).exists() else TENSTORRENT


def _require_runtime(proof: Proof, path: Path, runtime: str) -> None:
    if (proven := _runtime_of(proof, path.parent)) != runtime:
        if not isinstance(proof.runtime, str) and not (path.parent / BINDING).exists():
            raise ParityError(
                f"{path} names no runtime, so it counts for {TENSTORRENT}; if it was made with {runtime}, say so with "
                f"`parity bind {path.parent} --runtime {runtime}`"
            )
        how = f"; {PROVE} -p candidate {runtime}" if runtime != TENSTORRENT else ""
        raise ParityError(f"{path} is a proof for the runtime {proven!r}, and says nothing of {runtime}{how}")


def verify_files(claim: Claim) -> Pins:
    """Hash every file, and refuse by name any that is not as it was."""
    folder, expected = claim.folder, claim.manifest.digests(str(claim.folder / MANIFEST))
    since, remedy = "its proof", "restore it, or prove the checkpoint again"
    if not claim.manifest.is_ours and os.path.lexists(folder / BINDING):
        pinned, since = Binding.read(folder / BINDING).files, "it was bound"
        expected = pinned | (expected or {})
    elif expected is None:
        raise ParityError(
            f"{folder / MANIFEST} has no digests of the files, so nothing ties the proof to them; if they are the ones "
            f"that were proven, `parity bind {folder}` pins them from now on"
        )
    elif not claim.manifest.is_ours:
        remedy += f"; `parity bind {folder}` pins the files that the manifest leaves out"
    forget_digests()
    pins = Pins.of(folder)
    if found := differences(expected, pins.digests):
        raise ParityError(f'"{folder}" has changed since {since}: {found}; {remedy}')
    require_self_contained(pins)
    return pins


def bind(folder: Path, runtime: str | None = None) -> Binding:
    """Pin the files of a checkpoint that other tooling has proven. It never moves a pin."""
    manifest = _manifest(folder)
    if manifest.is_ours:
        raise ParityError(f"{folder / MANIFEST} pins its files already; if they have changed, {PROVE}")
    proofs = {name: Proof.read(folder / name) for name in PROOFS.values() if (folder / name).exists()}
    if all(_lack(proof, manifest) for proof in proofs.values()):
        reasons = [f"{name}: {_lack(proof, manifest)}" for name, proof in proofs.items()] or ["it has no proof"]
        raise ParityError(f'"{folder}" has no equivalence evidence to bind its files to ({"; ".join(reasons)})')
    listed = manifest.digests(str(folder / MANIFEST)) or {}
    forget_digests()
    pins = Pins.of(folder)
    require_self_contained(pins)
    if found := differences(listed, {name: pins.digests[name] for name in listed if name in pins.digests}):
        raise ParityError(f'"{folder}" has changed since its proof: {found}')
    if not os.path.lexists(folder / BINDING):
        write_record(folder, BINDING, Binding(runtime=runtime or TENSTORRENT, files=pins.digests).to_bytes())
    binding = Binding.read(folder / BINDING)
    found = differences(binding.files, pins.digests)
    if found or runtime not in (None, binding.runtime):
        raise ParityError(
            f'"{folder}" is bound already, {f"and since then {found}" if found else f"for {binding.runtime}"}; if it '
            f"has been proven again, delete {BINDING} and bind it again"
        )
    return binding
