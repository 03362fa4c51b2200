PYTHON ?= python3
BIN := .venv/bin
# Threads that spin while they wait would take the cores from the other workers.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses auto --maxprocesses 8
# A broken link or anchor, or a page that the navigation lacks, is an error.
SITE := $(BIN)/mkdocs build --strict
# Some tests of each kernel family. Torch's caching allocator is off for them, since it would hide
# an access out of bounds. So they cannot capture a CUDA graph.
SANITIZED := (hard_ or each_gpu_tile or pooling or all_rejected or large_on_gpu or both_directions \
  or a_norm_before or the_slope_and) and not cuda_graph

.PHONY: demo test test-slow test-gpu docs

demo: .venv/installed
	$(BIN)/faltung demo

test: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(SITE)
	$(PYTEST) -m 'not slow'

test-slow: .venv/installed
	$(BIN)/pip install --quiet --editable '.[models]'
	$(PYTEST) -m slow

# Needs a GPU, and compute-sanitizer from the CUDA toolkit. The API errors that it would report
# are cuda-bindings asking the driver which functions it has. To watch torch's kernels too, in the
# references, would take many times as long.
test-gpu: .venv/installed
	$(BIN)/pytest -m gpu
	for tool in memcheck racecheck; do \
	  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
	    --report-api-errors no $(foreach name,at6native cutlass xmma,--kernel-name-exclude kns=$(name)) \
	    $(BIN)/pytest -m gpu -k '$(SANITIZED)' || exit; \
	done

# Remakes the tables and the chart from benchmarks/results, and builds the manual in site/.
docs: .venv/installed
	$(BIN)/python benchmarks/publish.py
	$(SITE)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
