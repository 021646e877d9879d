# Each target first installs what it needs into .venv, at the versions of constraints.txt.

PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
PINNED := --quiet --constraint constraints.txt

.PHONY: help serve test check lint format bench bench-service peers image-check pin clean

help: ## list the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-14s %s\n", $$1, $$2 }' Makefile

serve: .venv/project.installed ## start the service; ARGS="model.onnx --port 9000"
	exec $(BIN)/rnnserve serve $(ARGS)

test: .venv/test.installed ## run the tests; SLOW=1 adds the slow ones, and ARGS go to pytest
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile $(if $(SLOW),,-m "not slow") $(ARGS)

check: lint test ## lint, then test

lint: .venv/lint.installed ## check format, style, types and the direction of imports
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

format: .venv/lint.installed ## format the code, and fix what ruff can
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

bench: peers ## measure the engine into docs/performance.md; SUITES="forward tiny"
	$(BIN)/python -m benchmarks --page docs/performance.md $(SUITES) $(ARGS)

bench-service: peers ## measure the service likewise; PARTS="steps realtime"
	set -e; for part in $(or $(PARTS),steps realtime calls generation interfaces drawn graph_forward overload fairness idle); do \
		tables=$$($(BIN)/python -m benchmarks.load.$$part); \
		echo "$$tables" | $(BIN)/python -m benchmarks.page docs/performance.md $$part; \
	done

peers: .venv/peers.installed ## install PyTorch and the rest that benchmarks and optional tests use
	@# OpenVINO requires this package, and reports its use through it.
	@$(BIN)/python -m pip uninstall -qqq --yes openvino-telemetry

image-check: ## build the image without Docker and serve from it (its script lists what it needs)
	scripts/check-image

pin: ## rewrite constraints.txt with the newest versions allowed; ARGS=--keep upgrades nothing
	$(PYTHON) scripts/pin.py $(ARGS)

clean: ## remove the environment, build outputs and the tools' caches
	rm -rf .venv .hypothesis .mypy_cache .pytest_cache .ruff_cache build dist

# An environment of another Python is replaced.
.venv/python.installed: .python-version
	@command -v $(PYTHON) >/dev/null || { echo "Install $(PYTHON), or name it: make PYTHON=..."; exit 1; }
	$(PYTHON) -m venv --clear .venv
	@touch $@

.venv/project.installed: .venv/python.installed pyproject.toml constraints.txt
	$(BIN)/python -m pip install $(PINNED) pip
	$(BIN)/python -m pip install $(PINNED) --build-constraint constraints.txt --editable .
	@touch $@

.venv/%.installed: .venv/project.installed
	$(BIN)/python -m pip install $(PINNED) --group $*
	@touch $@
