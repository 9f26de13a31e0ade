"""A copy of a checkpoint with other weights, to see whether a cache knows which weights it belongs to."""

import json
import math
import re
import shutil
from pathlib import Path

import numpy as np

from parity_lib.runtime.checkpoint import Checkpoint

TARGETS = (r"k_proj\.weight$", r"(attn|attention|mixer)\..*weight$")
"""The matrices that make the keys or, where a model has none of that name, those of whatever mixes its tokens."""


def alter(checkpoint: Checkpoint, folder: Path) -> Checkpoint | None:
    """Negate those matrices in one file, and link to the other files. None if there is no such matrix."""
    for pattern in TARGETS:
        for shard in sorted(checkpoint.folder.glob("*.safetensors")):
            if places := _matrices(shard, pattern):
                folder.mkdir(parents=True)
                for path in set(checkpoint.folder.iterdir()) - {shard}:
                    (folder / path.name).symlink_to(path)
                data = np.memmap(shutil.copyfile(shard, folder / shard.name), np.uint8, "r+")
                for start, end, width in places:
                    data[start + width - 1 : end : width] ^= 0x80  # the sign is the top bit of a value's last byte
                data.flush()
                return Checkpoint(str(folder), folder, checkpoint.trust_remote_code)
    return None


def _matrices(shard: Path, pattern: str) -> list[tuple[int, int, int]]:
    """Where each begins and ends in the file, and the bytes of one value. numpy cannot load bfloat16."""
    with shard.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        body = file.tell()
    tensors = [tensor for name, tensor in header.items() if re.search(pattern, name) and len(tensor["shape"]) == 2]
    spans = [(*tensor["data_offsets"], math.prod(tensor["shape"])) for tensor in tensors]
    return [(body + start, body + end, max((end - start) // size, 1)) for start, end, size in spans if size]
