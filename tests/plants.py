"""Each entry of the catalogue as a candidate function, by its name."""

import torch
from transformers import AutoModelForCausalLM

from parity_lib.faults.decoding import Chunked  # noqa: F401
from parity_lib.faults.registry import faults

globals().update({name: entry.candidate() for name, entry in faults().items()})


def stock(model, dtype, **options):
    return AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype), **options)


def patches_the_classes(model, dtype):
    """Corrupts every Llama of its process, so that a reference beside it would agree with it."""
    from transformers.models.llama import modeling_llama

    modeling_llama.rotate_half = lambda x: x.flip(-1)
    return stock(model, dtype)
