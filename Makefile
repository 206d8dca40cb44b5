# Each target does its own set-up, in .venv. The conformance suite has a newer torch, in .venv-libraries.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
PYTEST := $(BIN)/pytest -q -n 4 --dist loadgroup
LIBRARIES := .venv-libraries
FASHION := /usr/share/datasets/fashion-mnist
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

# Installs Debian's packages $(1) unless the command $(2) succeeds.
debian = @if ($(2)) >/dev/null; then :; \
	elif command -v apt-get >/dev/null; then $(SUDO) apt-get update -qq && $(SUDO) apt-get install -y -qq --no-install-recommends $(1); \
	else echo "Without $(1), the tests that need it are skipped."; fi

ON_GPU := PYTHONPATH=$(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH)) HF_HUB_OFFLINE=1 timeout --foreground -s INT -k 10 470 $(PYTHON) -u
GPU_TESTS_ELSEWHERE = $(shell grep -rl --include 'test_*.py' --exclude-dir gpu mark.gpu tests)
FOR_GPU_BENCHMARK := numpy, psutil
FOR_GPU_TESTS := $(FOR_GPU_BENCHMARK), pytest, cloudpickle, matplotlib, PIL
need-gpu = @$(PYTHON) -c 'import sys, torch, $(1); torch.cuda.is_available() or sys.exit(f"torch {torch.__version__} finds no CUDA GPU.")' \
	|| { echo "make $@ needs a GPU, and a Python with a CUDA build of torch and with $(1): make $@ PYTHON=path/to/python"; exit 1; }

.PHONY: demo test test-slow test-all test-conformance test-gpu lint format check-install bench bench-gpu fashion-mnist fortunes browser

demo: .venv/.demo
	$(BIN)/treadle demo

# Offline, so that a test that downloads a model fails until it is marked slow.
test: .venv/.dev
	HF_HUB_OFFLINE=1 $(PYTEST) -m "not slow"

test-slow: .venv/.dev fashion-mnist fortunes browser test-conformance
	$(PYTEST) -m slow

test-all: .venv/.dev fashion-mnist fortunes browser test-conformance
	$(PYTEST)

test-conformance: $(LIBRARIES)/.ready fashion-mnist fortunes
	$(LIBRARIES)/bin/pytest -q -n 2 tests/conformance

# With the Python and the torch that are there, so that it needs no network.
test-gpu:
	$(call need-gpu,$(FOR_GPU_TESTS))
	$(ON_GPU) -m pytest -q -m "gpu or any_device" --durations 10 tests/gpu $(GPU_TESTS_ELSEWHERE) $(ARGS)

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

bench: .venv/.bench $(LIBRARIES)/.ready fashion-mnist
	$(BIN)/python -m benchmarks.loop
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.loaders
	$(BIN)/python -m benchmarks.auto
	$(BIN)/python -m benchmarks.bounds
	$(BIN)/python -m benchmarks.files
	$(BIN)/python -m benchmarks.starvation
	$(BIN)/python -m benchmarks.ranks
	$(BIN)/python -m benchmarks.saving
	$(LIBRARIES)/bin/python -m benchmarks.checkpoints
	$(BIN)/python -m benchmarks.store
	$(BIN)/python -m benchmarks.mix
	$(BIN)/python -m benchmarks.predict
	$(BIN)/python -m benchmarks.report
	$(LIBRARIES)/bin/python -m benchmarks.ema

bench-gpu:
	$(call need-gpu,$(FOR_GPU_BENCHMARK))
	$(ON_GPU) -m benchmarks.gpu $(ARGS)

fashion-mnist:
	$(call debian,dataset-fashion-mnist,test -d $(FASHION))

fortunes:
	$(call debian,fortunes,test -f /usr/share/games/fortunes/wisdom)

browser:
	$(call debian,chromium-headless-shell fonts-dejavu-core,command -v chromium-headless-shell || command -v chromium)

# The pip that comes with Python 3.11 takes minutes to find versions of boto3 and aiobotocore that go together.
$(BIN)/python:
	$(PYTHON) -m venv .venv
	$(PIP) --upgrade pip

.venv/.demo: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(PIP) $(shell grep '^torch==' requirements-dev.txt) -e '.[demo]'
	touch $@

.venv/.dev: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(PIP) -r requirements-dev.txt
	touch $@

.venv/.bench: benchmarks/requirements.txt .venv/.dev
	$(PIP) -r benchmarks/requirements.txt
	touch $@

# The tests import a small part of these packages, so compiling all of them would only cost time.
$(LIBRARIES)/.ready: pyproject.toml requirements-libraries.txt
	$(PYTHON) -m venv $(LIBRARIES)
	$(LIBRARIES)/bin/python -m pip install --quiet --no-compile -r requirements-libraries.txt
	touch $@
