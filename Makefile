# Each target sets up .venv first if it has to. Pass notebook parameters as: make report ARGS="-p dtype float32"
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: report test test-mtplx lint lab setup gallery bench faults

report: $(READY)  ## Check the MLX port of SmolLM2-135M-Instruct against torch
	$(BIN)/parity run mlx $(ARGS)

test: lint  ## All checks of the project
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadscope $(ARGS)

test-mtplx: $(READY)  ## The tests of MTPLX, whose older libraries need an environment of their own
	$(PYTHON) -m venv .venv-mtplx
	.venv-mtplx/bin/pip install --quiet --editable '.[mtplx]'
	PARITY_MTPLX_PYTHON="$(CURDIR)/.venv-mtplx/bin/python" $(BIN)/pytest tests/test_mtplx.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

lab: $(READY)  ## JupyterLab on the notebooks
	$(BIN)/jupyter lab --ip=127.0.0.1 --allow-root notebooks

gallery: $(READY)  ## Regenerate the committed reports
	$(BIN)/parity run torch
	$(BIN)/parity run mlx
	$(BIN)/python examples/resave.py HuggingFaceTB/SmolLM2-135M-Instruct build/resaved
	$(BIN)/parity run mlx -p candidate_model build/resaved --out outputs/mlx-resaved; test $$? -eq 1
	$(BIN)/parity run tilelang
	$(BIN)/python examples/laya_checkpoint.py build/laya
	$(BIN)/parity run laya -p model build/laya
	$(BIN)/parity run speculative
	$(BIN)/parity run cache
	$(BIN)/parity run grammar

bench: $(READY)  ## Time the TileLang kernels beside torch, and hold them to their targets
	$(BIN)/python benchmarks/kernel_speed.py $(ARGS)

faults: $(READY)  ## Plant every known fault and honest difference in a real model, and score the verdicts
	$(BIN)/python benchmarks/catalogue.py $(ARGS)

setup: $(READY)  ## Install the pinned versions, and the parity command, into .venv

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "parity needs Python 3.11 or later; try: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[all,dev]'
	touch $@
