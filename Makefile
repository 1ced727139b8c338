PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

# The tests start hundreds of processes. Without bytecode, each would compile tokenfeed again.
unexport PYTHONDONTWRITEBYTECODE

PEERS := .venv-peers/.installed

.PHONY: demo test test-heavy test-gpu test-trainers lint docs bench bench-peers bench-scale

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt torch
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

# INPUT reaches the script through the environment, so the shell never interprets it.
demo: $(READY)
	$(BIN)/python examples/demo.py $${INPUT:+"$$INPUT"}

test: $(READY)
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal -m "not heavy"

test-heavy: $(READY)
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal -m heavy

# It lists what it skipped. `make test-gpu GPU_PYTHON=...` uses an environment that has the kernel packages.
test-gpu: $(if $(GPU_PYTHON),,$(READY))
	$(or $(GPU_PYTHON),$(BIN)/python) -m pytest -q -rs tests/gpu/test_gpu.py

test-trainers: $(READY)
	.ci/test-trainers $(ONLY)

# mypy and the reference need the folders under one `tokenfeed` parent, as they are when installed.
TYPES := build/types/tokenfeed/__init__.py
$(TYPES):
	mkdir -p $(@D)
	for part in package/__init__.py shards stream tools; do ln -sfn ../../../$$part $(@D)/; done

lint: $(READY) $(TYPES)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	MYPYPATH=build/types $(BIN)/mypy --strict -p tokenfeed

# The site is build/site/index.html. A broken link fails the build.
docs: $(READY) $(TYPES)
	rm -rf build/site-source
	mkdir build/site-source
	cp -r README.md CHANGELOG.md CONTRIBUTING.md docs examples build/site-source
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

bench: $(READY)
	$(BIN)/python -m benchmarks.run $(ONLY)

# The list is complete, and says why it is installed without dependencies.
$(PEERS): benchmarks/peers/requirements.txt
	$(PYTHON) -m venv --clear .venv-peers
	.venv-peers/bin/pip install --quiet --no-deps -r $<
	touch $@

bench-peers: $(READY) $(PEERS)
	$(BIN)/python -m benchmarks.peers $(ONLY)

bench-scale: $(READY)
	$(BIN)/python -m benchmarks.scale $(ONLY)
