"""The gate: proofs of checkpoints, and launching a server only on one."""
