# Works with GNU make 3.81, which macOS ships.

VENV ?= .venv
BIN := $(VENV)/bin
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
BENCH_DIR := .cache/bench
# Hundreds of ranks import mlx-lm, and each would compile it again.
unexport PYTHONDONTWRITEBYTECODE
export BOLTMESH_BUILD := $(abspath $(or $(CARGO_TARGET_DIR),target))/release

# The first Python that is new enough for mlx-lm; the one that comes with macOS is not.
PYTHON ?= $(shell for p in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$p && break; done)
NEW_VENV = $(or $(PYTHON),$(error no Python 3.11 or later is on PATH; install one, or set PYTHON)) -m venv
PIP_INSTALL := -m pip install --quiet --no-compile --disable-pip-version-check

.PHONY: build demo test lint bench help

build: ## build the command and the libraries into target/release
	cargo build --release

demo: build $(VENV)/.requirements ## run a real model on 3 ranks, over the virtual RDMA device
	"$(BOLTMESH_BUILD)/boltmesh" run -n 3 --link virtual --stats -- \
		$(BIN)/mlx_lm.generate --model $(MODEL) --prompt "What is the capital of France?" </dev/null

test: build $(VENV)/.requirements-dev ## run every test that needs no root
	cargo test --workspace
	$(BIN)/python -m pytest -n 2 --dist loadfile -m 'not root and not heavy and not release'

lint: $(VENV)/.requirements-dev ## check formatting, lints and types
	cargo fmt --all --check
	cargo clippy --target-dir target/lint --workspace --all-targets -- -D warnings
	for manifest in fuzz/Cargo.toml examples/rust/Cargo.toml; do \
		cargo fmt --manifest-path $$manifest --check && \
		cargo clippy --manifest-path $$manifest --target-dir target/lint -- -D warnings || exit; done
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	find . \( -name .git -o -name .cache -o -name .venv -o -name target \) -prune -o -type f -print0 \
		| xargs -0 awk 'FNR == 1 { if (/^#!.*[\/ ](ba)?sh$$/ || FILENAME ~ /\.sh$$/) print FILENAME; nextfile }' \
		| xargs $(BIN)/shellcheck

bench: build $(VENV)/.requirements $(BENCH_DIR)/openmpi/.installed $(BENCH_DIR)/mpich/.installed ## time boltmesh beside its peers; ARGS=--help lists the filters
	$(BIN)/python benchmarks/run.py --json $(BENCH_DIR)/results.json --svg $(BENCH_DIR)/results.svg $(ARGS)

help: ## list these targets
	@awk -F ':.*## ' '/^[a-z]+:.*## / { printf "make %-6s %s\n", $$1, $$2 }' Makefile

$(VENV)/.requirements $(VENV)/.requirements-dev: $(VENV)/.%: %.txt requirements.txt
	test -x $(BIN)/pip || $(NEW_VENV) $(VENV)
	$(BIN)/python $(PIP_INSTALL) -r $<
	touch $@

# Each MPI has an environment of its own, since they install files of the same names.
$(BENCH_DIR)/%/.installed: benchmarks/requirements.txt
	$(NEW_VENV) $(@D)
	$(@D)/bin/python $(PIP_INSTALL) --constraint $< $*
	touch $@
