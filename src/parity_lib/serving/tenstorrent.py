"""The docker command for a Qwen3.5 checkpoint in Tenstorrent's own format, and the limits of that image."""

import json
from pathlib import Path

from parity_lib.common.errors import ParityError
from parity_lib.common.fingerprints import fingerprint_value
from parity_lib.serving.gate import Claim
from parity_lib.serving.records import WITH_MTP
from parity_lib.serving.runtimes import MTP_CONFIG

IMAGE, CONTAINER = "qwen35-tt-native-quant:mtp", "qwen9b-native-api"
LONGEST_CONTEXT, MTP_TENSORS = 8192, 15
METAL = "/home/container_app_user/tt-metal"
DEVICE_CONFIG = {"tt": {"trace_region_size": 2**30, "l1_small_size": 24576, "sample_on_device_mode": "decode_only"}}


def require_supported(claim: Claim, context: int) -> None:
    if claim.manifest.scope != WITH_MTP:
        raise ParityError(f'the checkpoint\'s scope is {claim.manifest.scope!r}; tenstorrent supports "{WITH_MTP}"')
    needed = {"enabled": True, "num_speculative_tokens": 1, "source_tensor_count": MTP_TENSORS, "storage": "lossless"}
    for key, value in needed.items():
        if (stated := claim.manifest.mtp.get(key)) != value or isinstance(stated, bool) != isinstance(value, bool):
            raise ParityError(
                f"tenstorrent needs all {MTP_TENSORS} MTP tensors kept losslessly, to draft one token: the manifest's "
                f"mtp.{key} is {json.dumps(stated)}, and must be {json.dumps(value)}"
            )
    if context > LONGEST_CONTEXT:
        raise ParityError(f"--max-model-len is {context}; tenstorrent's context length is at most {LONGEST_CONTEXT}")


def command(claim: Claim, cache: Path, image: str, name: str, host: str, port: int, context: int) -> list[str]:
    for path in (claim.folder, cache):
        if ":" in str(path):
            raise ParityError(f'docker would read the colon in "{path}" as the end of the path; rename the folder')
    if image.startswith("-") or not image:
        raise ParityError(f'--image "{image}" is not the name of an image')
    address = f"[{host}]" if ":" in host else host
    mounts = ["/dev/hugepages:/dev/hugepages", "/dev/hugepages-1G:/dev/hugepages-1G"]
    mounts += [f"{claim.folder}:/model:ro", f"{cache}:/cache"]
    docker = [
        ("--name", name),
        ("--publish", f"{address}:{port}:8000"),
        ("--device", "/dev/tenstorrent:/dev/tenstorrent"),
        *(("-v", mount) for mount in mounts),
        ("--workdir", METAL),
        ("--entrypoint", f"{METAL}/python_env/bin/python"),
        *(("-e", f"{key}={value}") for key, value in sorted(_environment(claim).items())),
    ]
    server = [
        ("-m", "vllm.entrypoints.openai.api_server"),
        ("--model", "/model"),
        ("--served-model-name", "Qwen/Qwen3.5-9B"),
        ("--host", "0.0.0.0"),  # inside the container
        ("--port", "8000"),
        ("--max-model-len", str(context)),
        ("--max-num-seqs", "1"),
        ("--block-size", "64"),
        ("--max-num-batched-tokens", "16384"),
        ("--seed", "9472"),
        ("--enable-auto-tool-choice",),
        ("--tool-call-parser", "qwen3_coder"),
        ("--reasoning-parser", "qwen3"),
        ("--limit-mm-per-prompt", _compact({"image": 0, "video": 0})),
        ("--additional-config", _compact(DEVICE_CONFIG)),
        ("--speculative-config", MTP_CONFIG) if claim.mtp else (),
    ]
    return [word for words in [("docker", "run", "--rm"), *docker, (image,), *server] for word in words]


def _environment(claim: Claim) -> dict[str, str]:
    # Compiled kernels and converted tensors are reused only by the same checkpoint on the same runtime.
    identity = fingerprint_value({"manifest": claim.manifest.sha256, "runtime_sources": claim.proof.runtime_sources})
    return claim.variables | {
        "HF_MODEL": "/model",
        "MODEL_WEIGHTS_DIR": "/model",
        "TT_CACHE_PATH": f"/cache/{identity}",
        "HF_HUB_OFFLINE": "1",
        "TRANSFORMERS_OFFLINE": "1",
        "VLLM_TARGET_DEVICE": "tt",
        "TORCHDYNAMO_DISABLE": "1",
        "QWEN36_EVAL_PRECISION": _compact(claim.manifest.precision),
    }


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
