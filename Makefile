# Each target sets up .venv by itself. They need only make and Python 3.11 or newer.

# Oldest first: LiteRT's wheels for a new Python come some time after it.
PYTHON ?= $(shell for python in python3.11 python3.12 python3.13 python3.14 python3; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null \
	&& echo $$python && break; done)
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test test-fpga litex test-litex verify lint docs test-install test-exports bench bench-long bench-language bench-full-size area clean

demo: .venv/with-base
	@$(BIN)/systolica demo

# Each core has a worker, so numpy's own threads would only spin and take their time.
test: .venv/with-test
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --dist worksteal $(ARGS)

test-fpga: .venv/with-test-fpga
	$(BIN)/python -m pytest tests/fpga $(ARGS)

litex: .venv/with-test-litex
	$(BIN)/python -m examples.litex_soc $(ARGS)

test-litex: .venv/with-test-litex
	$(BIN)/python -m pytest tests/soc $(ARGS)

test-install: .venv/with-base
	$(BIN)/python tests/install.py $(ARGS)

test-exports: .venv/with-test .venv/with-export .venv/with-keras
	$(BIN)/python -m pytest tests/test_own_model.py $(ARGS)

verify: .venv/with-verify
	$(BIN)/python -m verify $(ARGS)

lint: .venv/with-test .venv/with-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: .venv/with-onnx
	$(BIN)/python -m manual.isa > docs/isa.md
	$(BIN)/python -m manual.operators
	$(BIN)/python -m benchmarks.headline
	$(BIN)/python examples/animate_array.py docs/array.svg

bench: .venv/with-bench
	$(BIN)/python -m benchmarks $(ARGS)

bench-long: .venv/with-bench .venv/with-export .venv/with-sentences
	$(BIN)/python -m benchmarks.float_models $(ARGS)

bench-language: .venv/with-bench .venv/with-transformers
	$(BIN)/python -m benchmarks.language $(ARGS)

area: .venv/with-fpga
	$(BIN)/python -m benchmarks.area $(ARGS)

bench-full-size: .venv/with-bench
	$(BIN)/python -m benchmarks.full_size $(ARGS)

clean:
	rm -rf .venv build dist *.egg-info .*_cache

$(BIN)/python:
	$(or $(PYTHON),$(error Python 3.11 or newer is needed; name one with PYTHON=)) -m venv .venv

.venv/with-base: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing Systolica into .venv"
	@$(INSTALL) --editable .
	@touch $@

.venv/with-%: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing Systolica with its '$*' extra into .venv"
	@$(INSTALL) --editable '.[$*]'
	@touch $@ .venv/with-base
