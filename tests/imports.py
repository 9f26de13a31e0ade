"""Files in the layout of laya's parity benchmark, from logits with a known error."""

import json

import numpy as np
from scipy.special import softmax


def laya_document(fault=lambda logits, question: logits, states=12, seed=0, rounding=0.02):
    rng, cases = np.random.default_rng(seed), []
    for state in range(states):
        for question, (kind, count) in {"team": ("choice", 6), "urgent": ("noul", 2), "mood": ("score", 4)}.items():
            exact = rng.normal(0, 3, count)
            stock, fast = exact + rng.normal(0, rounding, (2, count))
            paths = {"p_fp32": exact, "p_stock_bf16": stock, "p_fast": fault(fast, question)}
            about = {"state": f"mail/{state}", "question": question, "type": kind, "k": count}
            cases.append(about | {name: softmax(logits).tolist() for name, logits in paths.items()})
    return {"model": "a/decision-model", "gpu": "a GPU", "dtype": "torch.bfloat16", "cases": cases}


def written(path, document):
    path.write_text(json.dumps(document, indent=1))
    return path
