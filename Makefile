PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test docs

demo: .venv/installed
	$(BIN)/faltung demo

test: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses auto --maxprocesses 8

# Remakes the tables and the chart from benchmarks/results.
docs: .venv/installed
	$(BIN)/python benchmarks/publish.py

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
