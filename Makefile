ifeq ($(OS),Windows_NT)  # in Git Bash
PYTHON ?= python
BIN := .venv/Scripts
else
PYTHON ?= python3
BIN := .venv/bin
endif

.PHONY: demo test test-all lint docs install

demo: install
	$(BIN)/dualmem demo

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --ignore-glob '*_app.py'
	$(BIN)/pytest tests/*/*_app.py  # alone, as a starved browser loses clicks

test-all:
	DUALMEM_SLOW_TESTS=1 $(MAKE) test

lint: install docs node_modules/.package-lock.json
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --explicit-package-bases fiftyone_dualmem operators panels docs/site_*.py
	$(BIN)/lint-imports
	npm run --silent lint

docs: install
	$(BIN)/mkdocs build

node_modules/.package-lock.json: package-lock.json
	npm ci --silent

install: .venv/installed

.venv/installed: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	$(BIN)/dualmem doctor --install-mongodb
	touch $@
