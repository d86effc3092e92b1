PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALLED := .venv/installed
# One pytest worker per core, each with one BLAS thread. A file stays on one worker, which builds its fixtures once.
PYTEST := OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 VECLIB_MAXIMUM_THREADS=1 \
	$(BIN)/pytest --numprocesses logical --maxprocesses 8 --dist loadfile

.PHONY: demo test test-fast lint bench

demo: $(INSTALLED)
	@$(BIN)/basinscope demo

test: $(INSTALLED)
	$(PYTEST)

test-fast: $(INSTALLED)
	$(PYTEST) -m "not slow"

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	npx --yes @biomejs/biome@2.6.13 ci --error-on-warnings

bench: $(INSTALLED) .peers/installed
	$(BIN)/python benchmarks/table.py

# The peers choose their own versions, apart from the product. They share its torch, so that both sides have one kernel library.
.peers/installed: benchmarks/peers.txt $(INSTALLED)
	$(PYTHON) -m venv --clear .peers
	$(BIN)/python -c "import site; print(site.getsitepackages()[0])" >"$$(.peers/bin/python -c 'import site; print(site.getsitepackages()[0])')/shared.pth"
	.peers/bin/pip install --requirement benchmarks/peers.txt
	touch $@

$(INSTALLED): pyproject.toml constraints.txt .python-version
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable ".[model,dev]"
	touch $@
