"""A server as the candidate: the HTTP client, each server's dialect, its replies, and the probes."""
