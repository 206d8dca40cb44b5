# Each target does its own set-up, in .venv.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
FASHION := /usr/share/datasets/fashion-mnist
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: demo test lint format check-install bench fashion-mnist

demo: .venv/.demo
	$(BIN)/treadle demo

test: .venv/.dev fashion-mnist
	$(BIN)/pytest -q -n 2 --dist loadgroup

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

check-install: .venv/.dev
	bash .ci/check-install

bench: .venv/.bench fashion-mnist
	$(BIN)/python -m benchmarks.loop
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.loaders
	$(BIN)/python -m benchmarks.auto
	$(BIN)/python -m benchmarks.bounds
	$(BIN)/python -m benchmarks.files
	$(BIN)/python -m benchmarks.starvation
	$(BIN)/python -m benchmarks.ranks
	$(BIN)/python -m benchmarks.saving
	$(BIN)/python -m benchmarks.accelerator

fashion-mnist:
	@if [ -d $(FASHION) ]; then :; \
	elif command -v apt-get >/dev/null; then $(SUDO) apt-get update -qq && $(SUDO) apt-get install -y -qq dataset-fashion-mnist; \
	else echo "Without Debian's dataset-fashion-mnist, the test on its images is skipped."; fi

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(PIP) $(shell grep '^torch==' requirements-dev.txt) -e '.[demo]'
	touch $@

.venv/.dev: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(PIP) -r requirements-dev.txt
	touch $@

.venv/.bench: benchmarks/requirements.txt .venv/.dev
	$(PIP) -r benchmarks/requirements.txt
	touch $@
