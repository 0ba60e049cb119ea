PYTHON ?= python3
INSTALL = .venv/bin/python -m pip install --quiet --constraint constraints.txt
BUILT_FROM = pyproject.toml constraints.txt $(wildcard src/drillyard/engine/kernels/*.[ch]) src/drillyard/engine/kernels/build.py
PYTEST = .venv/bin/python -m pytest --numprocesses 2 --dist worksteal
# These two modules run only inside the sandbox's own process.
ELSEWHERE = .venv/bin/mypy --follow-imports silent --exclude 'sandbox/(confine|server)'

.PHONY: quickstart test test-all lint lint-style lint-types lint-win32 lint-darwin

quickstart: .venv/.installed
	.venv/bin/drillyard train ops --out runs/quickstart

test: .venv/.installed-dev
	$(PYTEST) -m 'not slow'

test-all: .venv/.installed-dev
	$(PYTEST)

# Apart, so that `make --jobs lint` runs them at once.
lint: lint-style lint-types lint-win32 lint-darwin

lint-style: .venv/.installed-dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/lint-imports

lint-types: .venv/.installed-dev
	.venv/bin/mypy

lint-win32 lint-darwin: lint-%: .venv/.installed-dev
	$(ELSEWHERE) --platform $* --cache-dir .mypy_cache/$*

.venv/bin/python:
	$(PYTHON) -m venv .venv

.venv/.installed: $(BUILT_FROM) | .venv/bin/python
	$(INSTALL) --editable .
	touch $@

.venv/.installed-dev: $(BUILT_FROM) | .venv/bin/python
	$(INSTALL) --editable '.[dev]'
	touch $@
