PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
BENCH := .tools/bench
OLDEST := .tools/oldest
WEED := .tools/seaweedfs/bin/weed
RCLONE := .tools/rclone/bin/rclone
SIMULATOR := .tools/simulated_gpu.so
ON_SIMULATED := $(BIN)/python -m tests.simulated_gpu
WITH_S3 := $(BIN)/python tests/s3/with_seaweedfs.py $(WEED)
CHAOS ?= --faults 100
# An interpreter that has the dependencies already. Without one, test-gpu builds its environments.
GPU_PYTHON ?=
GPU_TESTS := $(or $(GPU_PYTHON),$(BIN)/python)
GPU_BENCH := $(or $(GPU_PYTHON),$(BENCH)/bin/python) -m benchmarks --device cuda --live
GPU_RESULTS ?= runs
NAME_THE_GPU := import sys, torch; print(torch.cuda.get_device_name()) \
	if torch.cuda.is_available() else sys.exit("test-gpu needs a CUDA GPU, and torch sees none.")
FIND_THE_NEEDS := import milepost; milepost.Trainer
# An interrupted command still prints what it has.
WITHIN := timeout --foreground --signal=INT --kill-after=10
VERSIONS := .tools/versions
HOSTS ?= oldest early late
HOST_TESTS := tests/lifecycle/test_contract.py tests/integrations/*_trainer/test_resuming.py \
	tests/integrations/transformers_trainer/test_host_files.py
DEVICE_TESTS := tests/simulated_gpu tests/cuda

# In a minute the recipe's own model learns little but pairs of letters. A smaller one learns words.
DEMO := --steps 3000 --save.steps 500 --task.layers 2 --task.width 96 --task.context 32 \
	--task.batch_size 16 --task.lr 5e-3 --task.temperature 0.6

.PHONY: demo setup test test-slow test-install test-s3 test-versions test-simulated test-gpu
.PHONY: soak chaos bench lint

demo: .venv/.runtime
	$(BIN)/milepost run charlm runs/demo $(DEMO)

setup: .venv/.development

test: setup
	$(BIN)/pytest --numprocesses 3 --dist worksteal -m "not slow"

# The folders that it ignores are those of test-s3 and test-simulated.
test-slow: setup
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m slow \
		$(addprefix --ignore ,tests/s3 $(DEVICE_TESTS))

test-install: setup
	PYTHON=$(PYTHON) tests/install.sh

test-s3: setup $(OLDEST)/.installed | $(WEED)
	$(WITH_S3) $(BIN)/pytest -m "not moto" tests/s3
	$(BIN)/pytest -m moto tests/s3
	$(WITH_S3) env PYTHONPATH=$(CURDIR)/$(OLDEST) $(BIN)/pytest tests/s3/test_lock.py \
		tests/s3/test_store.py tests/storage/test_local_lock.py tests/storage/test_file_systems.py

# `make test` and `make test-slow` have the newest hosts. An older hub lacks the newest's plug-in.
test-versions: setup $(HOSTS:%=$(VERSIONS)/%/.installed) $(VERSIONS)/deepspeed/.installed
	PYTHONPATH=$(CURDIR)/$(VERSIONS)/deepspeed $(BIN)/pytest -k deepspeed \
		tests/integrations/transformers_trainer/test_processes.py
	for hosts in $(HOSTS); do \
		PYTHONPATH=$(CURDIR)/$(VERSIONS)/$$hosts $(BIN)/pytest --numprocesses 2 --dist worksteal \
			-p no:huggingface_hub -k "not OwnLoop and not Experiment" $(HOST_TESTS) || exit; \
	done

test-simulated: setup $(SIMULATOR)
	$(ON_SIMULATED) cuda $(BIN)/pytest --numprocesses 2 --dist worksteal $(DEVICE_TESTS)
	$(ON_SIMULATED) sim $(BIN)/pytest tests/simulated_gpu/test_another_accelerator.py

# Each part runs even if one before it fails, and the last gets what is left of eight minutes.
test-gpu: export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))
test-gpu: export PYTHONUNBUFFERED := 1
test-gpu: $(if $(GPU_PYTHON),,setup $(BENCH)/.installed)
	@end=$$(($$(date +%s) + 465)); status=0; \
	$(GPU_TESTS) -c '$(NAME_THE_GPU)' || exit; \
	$(GPU_TESTS) -c '$(FIND_THE_NEEDS)' || exit; \
	$(WITHIN) 130 $(GPU_TESTS) -m pytest --verbose --tb=short --continue-on-collection-errors \
		--ignore tests/cuda/workloads tests/cuda || status=1; \
	$(WITHIN) 90 $(GPU_BENCH) --sections gpu-stepping \
		--json $(GPU_RESULTS)/gpu-stepping.json || status=1; \
	left=$$((end - $$(date +%s))); \
	$(WITHIN) $$left $(GPU_BENCH) --sections gpu-saving --seconds $$((left - 20)) \
		--json $(GPU_RESULTS)/gpu-saving.json || status=1; \
	exit $$status

soak: setup
	$(BIN)/python -m tests.soak.soak

chaos: setup | $(WEED)
	$(WITH_S3) $(BIN)/python -m tests.chaos.chaos $(CHAOS)

bench: setup $(BENCH)/.installed | $(WEED) $(RCLONE)
	PATH="$(CURDIR)/$(dir $(RCLONE)):$$PATH" $(WITH_S3) $(BENCH)/bin/python -m benchmarks \
		--json benchmarks/results.json $(if $(SECTIONS),--update --sections $(SECTIONS))
	$(BENCH)/bin/python -m benchmarks.chart benchmarks/results.json docs/images/performance.png

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(SIMULATOR): tests/simulated_gpu/device.cpp .venv/.development
	mkdir -p $(@D)
	torch=$$($(BIN)/python -c 'import torch; print(torch.__path__[0])'); \
	g++ -std=c++20 -Wall -shared -fPIC $< -o $@ -isystem $$torch/include \
		-L$$torch/lib -Wl,-rpath,$$torch/lib -ltorch_cpu -lc10

$(WEED):
	micromamba create --quiet --yes --prefix $(CURDIR)/.tools/seaweedfs --channel conda-forge seaweedfs=4.18

$(RCLONE):
	micromamba create --quiet --yes --prefix $(CURDIR)/.tools/rclone --channel conda-forge rclone

# The oldest versions that pyproject.toml allows of what the locks rely on.
$(OLDEST)/.installed: Makefile | $(BIN)/pip
	rm -rf $(OLDEST)
	$(BIN)/pip install --quiet --no-warn-conflicts --target $(OLDEST) filelock==3.30.0 \
		s3fs==2025.2.0 aiobotocore==2.18.0
	touch $@

$(VERSIONS)/%/.installed: tests/versions/%.txt | $(BIN)/pip
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-deps --target $(@D) --requirement $<
	touch $@

# The peers bring JAX and much else, so they have an environment of their own.
$(BENCH)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(BENCH)
	$(BENCH)/bin/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	touch $@

.venv/.development: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[dev]'
	@# It asks for torchvision, which it can do without, and which needs its own build of torch.
	$(INSTALL) --no-deps litdata
	touch $@ .venv/.runtime
