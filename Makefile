PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-slurm gpu paper lint install

run: install
	$(BIN)/snakemake --cores all $(ARGS)

test: lint
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

test-slurm: install
	$(BIN)/pip install --quiet --editable '.[slurm]'
	unshare --net --mount $(BIN)/pytest -m slurm tests/test_slurm.py $(ARGS)

# For a GPU host's own Python, with the packages in docs/clusters.md. They download nothing.
gpu paper: export PYTHONPATH := src:$(PYTHONPATH)
gpu:
	$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no GPU here.")'
	$(PYTHON) -m pytest -q tests/gpu tests/ensemble/test_training.py tests/delta/test_posterior.py
	$(PYTHON) benchmarks/training.py mnist --device cuda --random-data
	$(PYTHON) benchmarks/training.py cifar10 --device cuda --random-data
	$(PYTHON) benchmarks/prediction.py --device cuda

# Nine minutes of the paper's MNIST study. Repeat it until it succeeds.
paper:
	$(PYTHON) -m sigmahat.bare config/mnist.yaml --out $(or $(OUT),results) \
		--config 'compute={device: cuda}' 'ensemble={members: 0}' \
		'quality={unfamiliar: none, dropout: false}' $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers 2

install: .venv/installed

# pip would compile on one core. A few packages ship files that don't compile, which pip ignores too.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile --editable '.[dev]'
	-$(BIN)/python -m compileall -qq -j 0 .venv/lib
	touch $@
