PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)
# The tests start hundreds of processes, which take twice as long if each has to compile the source.
unexport PYTHONDONTWRITEBYTECODE
INSTALL = .venv/bin/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable

.PHONY: demo reference test lint test-slow test-day test-deployment test-hosts test-install test-live bench

demo: .venv/demo
	@sh examples/demo.sh

reference: .venv/dev
	.venv/bin/python scripts/reference.py

test: .venv/dev
	.venv/bin/pytest --quiet --numprocesses 3 --dist worksteal

lint: .venv/dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

test-slow: .venv/dev
	.venv/bin/pytest --quiet --numprocesses 3 --dist worksteal -m slow

test-day: .venv/dev
	.venv/bin/pytest --quiet -m day tests/sandbox

test-deployment: .venv/dev
	.venv/bin/pytest --quiet -m deployment tests/deployment

test-hosts: .venv/dev .tools/hosts/installed
	sh tests/hosts/isolate.sh .venv/bin/pytest --quiet -m hosts tests/hosts

test-install: .venv/dev
	.venv/bin/pytest --quiet -m registry tests/install

test-live: .venv/dev
	.venv/bin/python scripts/local-model/serve.py -- .venv/bin/pytest --quiet -m live tests/live

bench: .venv/dev
	.venv/bin/python -m benchmarks.run $(ONLY)

.tools/hosts/installed: .ci/host-packages.txt
	PATH="$(CURDIR)/.tools/node/bin:$$PATH" xargs npm install --silent --prefix $(@D) --no-package-lock --save-exact <$<
	@touch $@

.venv/bin/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "capgraph needs Python 3.11+: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/demo .venv/dev: pyproject.toml constraints.txt | .venv/bin/python
	$(INSTALL) '.[$(@F)]'
	@touch $@
