"""Constrained decoding with xgrammar: parity's logits processor, and what watches and drills any other."""

from parity_lib.engines.spec import require_extra

require_extra("grammar")
