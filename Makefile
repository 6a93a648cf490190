PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo docs test lint gpu reproduce

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

demo: .venv/installed
	$(BIN)/avalanche-realistic demo

test: .venv/installed
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadscope

docs: .venv/installed
	$(BIN)/python docs/site_pages.py
	$(BIN)/zensical build --clean --strict

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu: .venv/installed
	$(BIN)/python -m pytest -q -m gpu
	$(BIN)/python benchmarks/speed.py --device cuda --no-cli
	$(BIN)/python benchmarks/speed.py --device cuda --cases base --no-cli --precision bfloat16 \
		strata ranpac l2p dualprompt coda_prompt inflora sd_lora rapf moe_adapter

reproduce: .venv/installed
	$(BIN)/avalanche-realistic sweep strata --download --out runs/reproduce/strata
	$(BIN)/python benchmarks/reproduce.py
