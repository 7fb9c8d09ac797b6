# The labs' unprivileged user must be able to run this interpreter, and pyverbs must match it.
# The distribution's own does both.
PYTHON ?= $(shell /usr/bin/python3 -c 'import sys; assert sys.version_info >= (3, 11); print(sys.executable)' 2>/dev/null || echo python3)
VENV ?= .venv
BIN := $(VENV)/bin
IN_PARALLEL := -n 2 --dist loadfile
# `make gpu` builds no environment: it takes a PYTHON that was given, else ours, else the PATH's.
GPU_PYTHON := $(if $(filter file,$(origin PYTHON)),$(or $(wildcard $(BIN)/python),python3),$(PYTHON))
DEVICE := cuda
LOG := build/gpu.log

.PHONY: demo quick test long gpu bench lint packages

demo: $(VENV)/.train ## Train two replicas on this machine.
	$(BIN)/meshctl up configs/local.yaml

quick: lint ## Lint, and the tests that need no lab and start no run.
	$(BIN)/pytest $(IN_PARALLEL) -m "not lab and not slow"

test: packages lint ## Lint and every test but the long ones.
	$(BIN)/pytest $(IN_PARALLEL) -m "not lab and not long"
	$(BIN)/pytest -m "lab and not long"

long: packages $(VENV)/.dev ## The rest: more faults and cases, many simulated runs, peers, real trainers.
	$(BIN)/pytest $(IN_PARALLEL) -m "long and not lab"
	$(BIN)/pytest -m "long and lab"

gpu: ## The scenarios for one GPU, with no network. DEVICE=cpu rehearses; ONLY="why kills" picks some.
	@$(GPU_PYTHON) -m tests.gpu --device $(DEVICE) --log $(LOG) $(ONLY)

bench: packages $(VENV)/.dev ## The benchmarks. ONLY="recovery calls" picks some.
	$(BIN)/python -m benchmarks $(ONLY)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

packages:
	@tests/labs/install-packages.sh

$(BIN)/pip:
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || tests/labs/install-packages.sh python3-venv
	$(PYTHON) -m venv $(VENV)

$(VENV)/.train: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e '.[train]'
	touch $@

$(VENV)/.dev: $(VENV)/.train
	$(BIN)/pip install --quiet -c constraints.txt -e '.[train,monarch,dev]'
	touch $@
