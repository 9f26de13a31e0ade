"""The yardstick for a notebook that decodes: the plain script, and then the two bfloat16 paths' greedy tokens.

Usage: python benchmarks/plain_decoding.py MODEL LENGTH ...
"""

import torch
from plain_script import lengths, models

TOKENS = {"min_new_tokens": 12, "max_new_tokens": 12}

for ids in (torch.randint(models[0].config.vocab_size, (1, int(length))) for length in lengths):
    stock, candidate = (model.generate(ids, do_sample=False, **TOKENS) for model in models[1:])
    print(stock.equal(candidate))
