# Each target sets up what it needs in .venv. Only Python 3.15 and make are assumed.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow lint docs wheel bench

demo: .venv/installed
	$(BIN)/tapwise demo

test: .venv/installed-test
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile -m 'not slow'

# The exhaustive checks, which include every paper's verdicts.
test-slow: .venv/installed-test
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile -m slow

lint: .venv/installed-test .venv/installed-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds the manual into site/.
docs: .venv/installed-docs
	$(BIN)/zensical build --strict --clean

# Builds the wheel, installs it outside the checkout and runs the main job from there.
wheel: $(BIN)/python
	directory=$$(mktemp -d) && trap 'rm -rf "$$directory"' EXIT && \
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir "$$directory" . && \
	$(PYTHON) -m venv "$$directory/env" && cd "$$directory" && \
	env/bin/python -m pip install --quiet tapwise-*.whl && env/bin/tapwise demo && \
	env/bin/python -c "import numpy as np; x = np.random.randn(999); np.save('s', [x, np.roll(x, 3)])" && \
	env/bin/tapwise identify s.npy --out fit

# Also needs a C compiler, liquid-dsp and SpeexDSP (Debian: libliquid-dev libspeexdsp1).
bench: .venv/installed-bench
	$(BIN)/python -m benchmarks $(ONLY)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
