# Every target builds the environment it needs. STACK names a file in constraints/.
PYTHON ?= python3
STACK ?= current
VENV := $(if $(filter current,$(STACK)),.venv,.venv-$(STACK))
BIN := $(VENV)/bin
PINS := constraints/$(STACK).txt
READY := $(VENV)/.installed
PYTEST := $(BIN)/python -m pytest -n 2 --dist worksteal
STAGING := PYTHONPATH=tools $(BIN)/python -m staging

.PHONY: install other-stacks simulated-device demo lint docs bench sweep gpu-wheels patch-checkout patch-save patch-status
.PHONY: test test-cpu test-simulated test-diffs test-gpu test-all test-exhaustive test-latest test-upstream

install: $(READY)

# The current stack needs only Python and pip. The others name a Python of their own, which micromamba provides.
$(READY): pyproject.toml setup.py $(PINS) constraints/tools.txt
ifeq ($(STACK),current)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -c $(PINS) -e ".[dev]"
else
	tools/environment.sh $(VENV) "$$(sed -n 's/^# Python //p' $(PINS))" "$$(sed -n 's/^torch==//p' $(PINS))" \
		--compile-bytecode -c $(PINS) -e ".[dev]"
endif
	touch $@

other-stacks:
	$(MAKE) install STACK=oldest
	$(MAKE) .venv-newest/.async-io STACK=newest

simulated-device: $(READY)
	$(BIN)/python tests/simulated/build.py

# The demo has an environment of its own, without DeepSpeed and the tests' libraries.
.venv-demo/.installed: pyproject.toml setup.py constraints/current.txt
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/python -m pip install --quiet --disable-pip-version-check -c constraints/current.txt -e ".[demo]"
	touch $@

demo: .venv-demo/.installed
	@.venv-demo/bin/python examples/fsdp_resume.py $(ARGS)

$(VENV)/.async-io: $(READY)
	tools/async_io.sh $(BIN)/python
	touch $@

test: $(VENV)/.async-io
	$(PYTEST) tests/cpu --quick $(ARGS)

test-cpu: $(VENV)/.async-io
	$(PYTEST) tests/cpu $(ARGS)

test-simulated: $(VENV)/.async-io
	$(PYTEST) --simulated $(ARGS)

test-diffs: $(VENV)/.async-io
	$(PYTEST) tests/cpu --diffs=own $(ARGS)

# It uses the host's own Python and libraries, and needs no network. `make gpu-wheels` gathers what they lack.
test-gpu:
	@rm -rf build/gpu-site
	@$(if $(wildcard build/wheels/*.whl),$(PYTHON) -m pip install --quiet --no-index --no-deps --target build/gpu-site build/wheels/*.whl)
	@PYTHONPATH=$(CURDIR)/src:$(CURDIR)/tests:$(CURDIR)/build/gpu-site $(PYTHON) -m gpu.sitting $(ARGS)

gpu-wheels: $(READY)
	$(BIN)/python tools/gpu_wheels.py $(ARGS)

sweep: $(READY)
	PYTHONPATH=tools $(BIN)/python -m sweep $(ARGS)

test-all: lint
	$(MAKE) test-cpu test-diffs test-simulated
	$(MAKE) test-cpu STACK=oldest
	$(MAKE) test-cpu STACK=newest

test-exhaustive: $(VENV)/.async-io
	$(PYTEST) tests/cpu --exhaustive -k "saves/saving or no_harm/matrix or resume_anywhere or reproduction" $(ARGS)

# The environment is made anew each time, since what is newest changes.
test-latest:
	rm -rf .venv-latest
	$(MAKE) test-cpu STACK=latest

test-upstream: $(READY)
	$(BIN)/python tools/upstream_tests.py $(or $(ARGS),scripts accelerate $(if $(TRANSFORMERS),trainer) torch)
	$(if $(ARGS),,$(MAKE) test-upstream STACK=oldest ARGS="fsdp2 checkpoint")

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(READY)
	PYTHONPATH=tools $(BIN)/python -m sweep.tables
	$(BIN)/python tools/catalogue.py
	$(STAGING) pages

patch-checkout: $(VENV)/.async-io
	@$(STAGING) checkout "$$ID"

patch-save: $(VENV)/.async-io
	@$(STAGING) save "$$ID"

# On the newest releases, unless STACK is given.
ifeq ($(origin STACK),file)
patch-status:
	rm -rf .venv-latest
	$(MAKE) patch-status STACK=latest
else
patch-status: $(VENV)/.async-io
	@$(STAGING) status $$ID
endif

bench: $(READY)
	$(BIN)/python benchmarks/_table.py $(ARGS)
