"""`parity serve`: pass the gate, and then start the server that the proof is for."""

import argparse
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from parity_lib.common.defaults import SERVED_RUNTIMES
from parity_lib.common.digests import stamp
from parity_lib.common.errors import ParityError
from parity_lib.common.fingerprints import fingerprint_file
from parity_lib.common.precision import PRECISIONS
from parity_lib.common.processes import claim_port, running
from parity_lib.serving import tenstorrent, variables
from parity_lib.serving.builds import installed_build
from parity_lib.serving.devices import SPELLINGS, device_kind
from parity_lib.serving.files import Pins, is_weights
from parity_lib.serving.gate import PROVE, Claim, read_claim, verify_files
from parity_lib.serving.records import TENSTORRENT
from parity_lib.serving.runtimes import AWAY, Launch, is_ready, require_runtime

SHORTEST_CONTEXT = 128
WATCH_SECONDS = 0.25


def serve(options: argparse.Namespace) -> int:
    folder = options.checkpoint.expanduser().resolve()
    cache = options.cache_root and options.cache_root.expanduser().resolve()
    _check_options(options, folder, cache)
    claim = read_claim(folder, options.runtime, None if options.mtp is None else options.mtp == "on")
    if claim.runtime not in SERVED_RUNTIMES:
        raise ParityError(
            f'the proof of "{folder}" is for the runtime {claim.runtime!r}, which parity does not serve with; '
            f"{PROVE} -p candidate vllm, llama.cpp or mlx"
        )
    if options.dtype not in (None, claim.proof.precision):
        raise ParityError(f"the proof is for the precision {claim.proof.precision!r}, and --dtype is {options.dtype}")
    return _in_docker(claim, options, cache) if claim.runtime == TENSTORRENT else _here(claim, options, cache)


def _check_options(options: argparse.Namespace, folder: Path, cache: Path | None) -> None:
    if not 1 <= options.port <= 65535:
        raise ParityError(f"--port is {options.port}; a port is from 1 to 65535")
    if not re.fullmatch(r"[\w:][\w.:%-]*", options.host):
        raise ParityError(f'--host "{options.host}" is not an address')
    if options.max_model_len is not None and options.max_model_len < SHORTEST_CONTEXT:
        raise ParityError(
            f"--max-model-len is {options.max_model_len}; a context length is at least {SHORTEST_CONTEXT}"
        )
    if cache and (cache.is_relative_to(folder) or folder.is_relative_to(cache)):
        raise ParityError("the checkpoint and --cache-root must be independent folders, with neither inside the other")


def _in_docker(claim: Claim, options: argparse.Namespace, cache: Path | None) -> int:
    context = options.max_model_len or tenstorrent.LONGEST_CONTEXT
    tenstorrent.require_supported(claim, context)
    if cache is None:
        raise ParityError("tenstorrent needs --cache-root, a folder for its compiled kernels")
    if options.trust_remote_code:
        raise ParityError("--trust-remote-code does not apply to tenstorrent; drop it")
    image, name = options.image or tenstorrent.IMAGE, options.name or tenstorrent.CONTAINER
    command = tenstorrent.command(claim, cache, image, name, options.host, options.port, context)
    verify_files(claim)
    print(shlex.join(command), flush=True)
    if options.print_command:
        return 0
    if not options.device_ownership_confirmed:
        raise ParityError(
            "one process at a time can own the card, and parity never stops another; stop its other workloads "
            "yourself, and pass --device-ownership-confirmed"
        )
    if shutil.which(command[0]) is None:
        raise ParityError("docker is not on PATH")
    cache.mkdir(parents=True, exist_ok=True)
    return os.execvp(command[0], command)


def _here(claim: Claim, options: argparse.Namespace, cache: Path | None) -> int:
    if options.image is not None:
        raise ParityError(f"--image applies to tenstorrent alone; {claim.runtime} runs on this machine")
    if claim.proof.precision not in PRECISIONS:
        raise ParityError(
            f"the proof is for the precision {claim.proof.precision!r}; {claim.runtime} runs in {', '.join(PRECISIONS)}"
        )
    if claim.mtp and claim.manifest.mtp.get("enabled") is not True:
        raise ParityError("--mtp is on, and the manifest shows no MTP head")
    if (context := claim.proof.max_model_len) is not None and not (type(context) is int and context > 0):
        raise ParityError(f"the proof's max_model_len is {context!r}, which is not a number of tokens")
    _require_proven_options(claim, options)
    _require_proven_build(claim)
    tuning = {name: value for name, value in claim.variables.items() if name != variables.MTP_MODE}
    _require_proven_device(claim, tuning)
    pins = verify_files(claim)
    launch = Launch(
        claim.runtime,
        _model(claim, pins),
        claim.proof.precision,
        options.port,
        options.host,
        options.name or claim.folder.name,
        claim.mtp,
        options.max_model_len or context,
        options.trust_remote_code,
        tuning | ({"VLLM_CACHE_ROOT": str(cache)} if cache and claim.runtime == "vllm" else {}),
        claim.proof.device == "cpu",
        claim.proof.launch_options,
    )
    environment = launch.environment() | {name: os.environ[name] for name in variables.API_KEYS if name in os.environ}
    print(shlex.join(launch.command()), flush=True)
    if claim.proof.budget is not None:
        _say(f"the proof allows its weights a loss of {claim.proof.budget!r} nats")
    if claim.proof.is_ours and _proven_device(claim) is None:
        _say("the proof does not say which kind of device it was made on; prove it again to have that checked")
    if launch.context != context:
        _say(f"the proof was made with {f'a context of {context}' if context else 'the default context'}")
    if tuning:
        _say(f"the proof sets {shlex.join(f'{name}={value}' for name, value in tuning.items())}")
    if left_out := variables.left_out(environment):
        _say(f"the server does not get {', '.join(left_out)} from this environment: the proof was made without")
    if options.print_command:
        return 0
    require_runtime(claim.runtime)
    if claim.runtime == "mlx" and (keys := [name for name in variables.API_KEYS if name in environment]):
        _say(f"mlx_lm.server asks for no key, whatever {keys[0]} says")
    claim_port(launch.host, launch.port)
    signal.signal(signal.SIGHUP, signal.getsignal(signal.SIGHUP) or signal.default_int_handler)
    with suppress(KeyboardInterrupt), running(launch.command(), env=environment, cwd=AWAY) as process:
        _watch(process, launch, pins)
    return 0


def _require_proven_options(claim: Claim, options: argparse.Namespace) -> None:
    proof = claim.proof
    if proof.is_ours and options.trust_remote_code != proof.trust_remote_code:
        how = "without" if options.trust_remote_code else "with"
        raise ParityError(f"the proof was made {how} the checkpoint's own code, so serve it {how} --trust-remote-code")
    if proof.fixed_context and options.max_model_len not in (None, proof.max_model_len):
        raise ParityError(
            "this model's RoPE factors depend on the context at launch; drop --max-model-len, or prove it with that one"
        )


def _require_proven_build(claim: Claim) -> None:
    """A new release can read the same files in another way."""
    then, now = claim.proof.runtime_sources, installed_build(claim.runtime)
    if claim.proof.is_ours and now is not None and then != now:
        then = then if isinstance(then, dict) else {}
        names = [name for name in then | now if then.get(name) != now.get(name)]
        found = ", ".join(f"{name} was {then.get(name, 'absent')} and is {now.get(name, 'absent')}" for name in names)
        raise ParityError(f"the proof is for another build of the runtime {claim.runtime}: {found}; {PROVE}")


def _proven_device(claim: Claim) -> str | None:
    """Where it was not observed, `device` is the parameter, which placed mlx and no other server."""
    device = claim.proof.device
    placed = claim.runtime == "mlx" and device not in (None, "auto")
    return SPELLINGS.get(str(device), str(device)) if claim.proof.device_observed or placed else None


def _require_proven_device(claim: Claim, tuning: dict[str, str]) -> None:
    """Each kind of device has kernels of its own, and faults of its own."""
    if (proven := _proven_device(claim)) is None or installed_build(claim.runtime) is None:
        return
    if (now := device_kind(claim.runtime, tuning, on_cpu=proven == "cpu")) != proven:
        here = f"would run on {now}" if now else "does not say which it would use"
        raise ParityError(
            f"the proof was made on the device {proven}, and here {claim.runtime} {here}; {PROVE} on this machine"
        )


def _model(claim: Claim, pins: Pins) -> Path:
    if claim.runtime != "llama.cpp":
        return claim.folder
    files = [name for name in pins.digests if name.endswith(".gguf") and claim.manifest.gguf in (None, name)]
    if len(files) != 1:
        raise ParityError(f'llama.cpp takes one GGUF file, and "gguf" in the manifest names none of "{claim.folder}"')
    return claim.folder / files[0]


def _watch(process: subprocess.Popen[bytes], launch: Launch, pins: Pins) -> None:
    """A server reads its files well after they were hashed, and may go on reading its weights through a map."""
    ready = False
    weights = {name: found for name, found in pins.stamps.items() if is_weights(name)}
    while True:
        with suppress(subprocess.TimeoutExpired):
            if status := process.wait(WATCH_SECONDS):
                raise ParityError(f"{launch.runtime} exited with status {status}")
            return
        if not ready:
            ready = is_ready(launch.url)
            if touched := pins.touched():
                raise ParityError(f"the server was stopped: while it loaded, {touched}")
            if ready:
                _say(f"serving {launch.name} at {launch.url}")
        for name, before in weights.items():
            with suppress(FileNotFoundError):  # it keeps the file that it opened, if that is removed or replaced
                if (now := stamp(pins.folder / name)) != before and now.inode == before.inode:
                    if fingerprint_file(pins.folder / name) != pins.digests[name]:
                        raise ParityError(f"the server was stopped: {name} was changed while it ran")
                    weights[name] = now


def _say(text: str) -> None:
    print(f"parity: {text}", file=sys.stderr, flush=True)
