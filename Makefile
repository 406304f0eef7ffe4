PYTHON ?= python3
VENV := .venv
# Where .ci/install puts the programs that Debian does not have.
TOOLS ?= $(HOME)/.cache/gputally-tools
export PATH := $(CURDIR)/$(VENV)/bin:$(TOOLS)/bin:$(PATH)
BIN := $(VENV)/bin

.PHONY: demo test lint test-gpu bench generate pins

demo: $(VENV)/.runtime
	$(BIN)/gputally demo $(ARGS)

test: lint
	$(BIN)/pytest -n 3 --dist loadgroup $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-gpu: $(VENV)/.dev
	$(BIN)/pytest -m gpu $(ARGS)

bench: $(VENV)/.dev
	unshare --mount $(BIN)/python -m benchmarks.footprint $(ARGS)

generate: $(VENV)/.dev
	$(BIN)/python -m grpc_tools.protoc -I exporter --python_out=exporter --pyi_out=exporter \
		exporter/gputally/sources/kubelet/podresources.proto
	$(BIN)/python -m gputally.agent.reference > docs/metrics.md
	$(BIN)/python -m dashboards

pins: $(VENV)/.dev
	$(BIN)/pip install --quiet --upgrade --upgrade-strategy eager --editable '.[dev]'
	{ head -n 1 constraints.txt; $(BIN)/pip freeze --exclude-editable; } > constraints.new
	mv constraints.new constraints.txt

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@ $(VENV)/.runtime
