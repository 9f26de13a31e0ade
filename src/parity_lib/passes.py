"""Every pass that parity has, for a notebook to list."""

from parity_lib.runtime.passes import action_head, decode, forward
from parity_lib.runtime.record import planned_passes
from parity_lib.techniques.coverage.passes import beyond_the_workload
from parity_lib.techniques.prefix_cache.passes import forward_for_a_function, reuse_prefixes
from parity_lib.techniques.sampling.passes import sample
from parity_lib.techniques.server.passes import chats_and_streams, warm_requests
from parity_lib.techniques.speculative.passes import forward_unless_driven, speculate, stop_in_a_block, without_drafts

__all__ = [
    "action_head",
    "beyond_the_workload",
    "chats_and_streams",
    "decode",
    "forward",
    "forward_for_a_function",
    "forward_unless_driven",
    "planned_passes",
    "reuse_prefixes",
    "sample",
    "speculate",
    "stop_in_a_block",
    "warm_requests",
    "without_drafts",
]
