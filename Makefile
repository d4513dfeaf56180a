PYTHON ?= python3
ENGINE ?= transformers
MANIFEST ?= examples/quickstart.yaml
REGISTRY ?= localhost
TAG ?= 0.1.0
BUILDER ?= docker
BASE ?=
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses=2 --dist=loadgroup --no-loadscope-reorder

.PHONY: help vllm programs demo test test-cuda test-long test-node check lint quick generate bench images

help: ## List these commands
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "%-10s %s\n", $$1, $$2}' Makefile

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile torch==2.13.0
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@

demo: .venv/ready ## Run the quick start on a throwaway local cluster; ENGINE=vllm adds a vLLM pod
	@$(BIN)/python -m tools.programs cluster $(filter vllm,$(ENGINE))
	@exec $(BIN)/python -m tools.demo --engine $(ENGINE) $(MANIFEST)

# vLLM has an environment of its own, so it is installed beside .venv.
vllm:
	$(PYTHON) -m tools.programs vllm

programs: .venv/ready
	$(BIN)/python -m tools.programs cluster checks cuda

test: ## Run every check, and every test but the long ones
	$(MAKE) --jobs=3 --output-sync --no-print-directory vllm programs lint
	$(PYTEST) --durations=15 -m 'not long'

test-cuda: .venv/ready ## Run the CUDA path on a GPU that computes nothing; needs no driver
	$(BIN)/python -m tools.programs cuda
	$(BIN)/pytest --numprocesses=2 --durations=10 tests/cuda

test-long: .venv/ready ## Run the tests that take a minute or more each
	$(BIN)/python -m tools.programs cluster checks cuda vllm
	$(PYTEST) --durations=0 -m long

test-node: .venv/ready ## Build both images, and run them under a real kubelet in QEMU; needs root
	$(BIN)/python -m tools.programs cluster node vllm
	$(BIN)/pytest tests/node --verbose --durations=0 -rP -o faulthandler_timeout=7200

check: lint ## Run lint and the unit tests
	$(BIN)/pytest --quiet --numprocesses=2 -m unit

lint: .venv/ready ## Run ruff, mypy and the import contracts
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

quick: .venv/ready ## Run the tests that start no server
	$(BIN)/pytest -m 'not slow'

generate: .venv/ready ## Write the CRD, the field reference, the table of models and the dashboards
	$(BIN)/python -m tools.generate

bench: .venv/ready ## Measure speed and memory against TRL; pass options in ARGS
	$(BIN)/python -m tools.programs trl
	$(BIN)/python -m benchmarks.speed $(ARGS)

images: ## Build and push both images to REGISTRY; BASE replaces the trainer's vLLM image
	$(BUILDER) build -f operator/Dockerfile -t $(REGISTRY)/rljob-operator:$(TAG) .
	$(BUILDER) build -f trainer_image/Dockerfile $(if $(BASE),--build-arg BASE=$(BASE)) -t $(REGISTRY)/rljob-trainer:$(TAG) .
	$(BUILDER) push $(REGISTRY)/rljob-operator:$(TAG)
	$(BUILDER) push $(REGISTRY)/rljob-trainer:$(TAG)
