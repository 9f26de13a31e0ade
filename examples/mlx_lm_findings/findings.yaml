# What confirm.py shows. docs/mlx-lm.md describes each finding.

neox-gelu:
  architectures: [gpt_neox]
  changes:
    - {file: mlx_lm/models/gpt_neox.py, old: "nn.gelu_approx(", new: "nn.gelu("}
