# Every target builds the environment it needs. STACK names a file in constraints/.
PYTHON ?= python3
STACK ?= current
VENV := $(if $(filter current,$(STACK)),.venv,.venv-$(STACK))
BIN := $(VENV)/bin
READY := $(VENV)/.installed

.PHONY: install demo test test-accidents lint docs bench

install: $(READY)

$(READY): pyproject.toml constraints/$(STACK).txt constraints/tools.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -c constraints/$(STACK).txt -e ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/python examples/fsdp_resume.py $(ARGS)

$(VENV)/.async-io: $(READY)
	tools/async_io.sh $(BIN)/python
	touch $@

test: $(VENV)/.async-io
	$(BIN)/python -m pytest -n 2 $(ARGS)

test-accidents: $(READY)
	$(BIN)/python -m pytest -n 2 tests/cpu/test_saving.py --exhaustive $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(READY)
	$(BIN)/python tools/catalogue.py

bench: $(READY)
	$(BIN)/python benchmarks/_table.py $(ARGS)
