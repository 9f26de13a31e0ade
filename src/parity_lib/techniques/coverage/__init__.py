"""What production asks beyond a workload: long contexts, wide batches, sampling settings and chats with tools."""
