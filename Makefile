TORCH ?= torch==2.13.0
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo install lint test test-full test-long learn bench gpu

demo: .venv/core
	$(BIN)/python train_dit.py --preset pixel --steps 1400 --decay-steps 700 --out runs/demo
	$(BIN)/python sample.py --ckpt runs/demo --out runs/demo/generated --batch-size 8
	@echo "report: runs/demo/report.html"

install: .venv/dev

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: .venv/test
	$(BIN)/python -m pytest $(FLAGS)

# Three workers keep two cores busy, because many tests wait for a rank or a timeout.
test-full: .venv/dev
	$(BIN)/python -m pytest tests/full -n 3 --dist loadfile $(FLAGS)

test-long: .venv/dev
	$(BIN)/python -m pytest tests/long $(FLAGS)

learn: .venv/dev
	$(BIN)/python -m tests.learn $(CHECKS)

bench: .venv/dev
	$(BIN)/python -m tests.bench $(CASES)

gpu: .venv/core
	$(BIN)/python -m tests.gpu $(CHECKS)

.venv/core: requirements.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" -r requirements.txt
	touch $@

.venv/test: .venv/core
	$(BIN)/pip install --quiet pytest
	touch $@

# The scripts run from the checkout, so only the dependencies stay installed.
.venv/dev: .venv/core pyproject.toml
	$(BIN)/pip install --quiet "$(TORCH)" ".[dev]"
	$(BIN)/pip uninstall --quiet --yes nanoreel
	touch $@
