# Every target builds the environment it needs. STACK names a file in constraints/.
PYTHON ?= python3
STACK ?= current
VENV := $(if $(filter current,$(STACK)),.venv,.venv-$(STACK))
BIN := $(VENV)/bin
READY := $(VENV)/.installed
PYTEST := $(BIN)/python -m pytest -n 2 --dist worksteal
STAGING := PYTHONPATH=tools $(BIN)/python -m staging

.PHONY: install older-stack simulated-device demo lint docs bench patch-checkout patch-save patch-status
.PHONY: test test-cpu test-simulated test-diffs test-all test-exhaustive test-latest test-upstream

install: $(READY)

$(READY): pyproject.toml setup.py constraints/$(STACK).txt constraints/tools.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -c constraints/$(STACK).txt -e ".[dev]"
	touch $@

older-stack:
	$(MAKE) install STACK=mid-2025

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

# Both stacks pin the same torch, so a test of torch alone would only repeat itself.
test-all: lint
	$(MAKE) test-cpu test-diffs test-simulated
	$(MAKE) test-cpu STACK=mid-2025 ARGS='-m "not torch_only"'

test-exhaustive: $(VENV)/.async-io
	$(PYTEST) tests/cpu --exhaustive -k "saves/saving or no_harm/matrix or resume_anywhere or reproduction" $(ARGS)

# The environment is made anew each time, since what is newest changes.
test-latest:
	rm -rf .venv-latest
	$(MAKE) test-cpu STACK=latest

test-upstream: $(READY)
	$(BIN)/python tools/upstream_tests.py $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(READY)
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
