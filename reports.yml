# The committed reports. `parity run reports.yml` makes those that are out of date; docs/ci.md describes this file.
format: parity-reports/1
runs:
  - notebook: torch

  - notebook: mlx

  - name: mlx-resaved
    notebook: mlx
    prepare: python examples/resave.py HuggingFaceTB/SmolLM2-135M-Instruct build/resaved
    parameters:
      candidate_model: build/resaved
    expect: different  # mlx-lm misses the RoPE base where transformers 5 writes it

  - notebook: tilelang

  - notebook: laya
    prepare: python examples/laya_checkpoint.py build/laya
    parameters:
      model: build/laya

  - notebook: speculative

  - notebook: cache

  - notebook: grammar

  - notebook: compare
    parameters:
      evidence: outputs/laya/evidence/laya.json
