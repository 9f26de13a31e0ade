format: parity-reports/1
runs:
  - name: report
    notebook: small.ipynb
    parameters:
      candidate: torch+eager
    expect: inconclusive
