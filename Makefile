PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest
LOWEST ?= build/lowest

.PHONY: install browser demo lint test test-lowest test-store test-windows test-slow test-real-size test-gpu bench bench-gpu docs

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[s3,gcs,wandb,curate,bench,dev]'
	touch $@

# The report's tests open it in Chromium.
browser:
	@command -v chromium >/dev/null || { [ "$$(id -u)" = 0 ] && apt-get update -qq && apt-get install -qq -y chromium >/dev/null; } \
		|| echo "Install Chromium (apt-get install chromium), or the tests of the report will fail."

demo: install
	$(BIN)/kinoloom demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: install browser
	$(PYTEST) --numprocesses 2 --dist loadfile --no-loadscope-reorder

# The list is each direct dependency at its lower bound. As a constraint, it keeps the test tools from raising one.
test-lowest: install browser
	$(BIN)/uv venv --quiet --clear --seed --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip compile --quiet --python $(LOWEST) --resolution lowest-direct --no-deps \
		--extra s3 --extra gcs --extra wandb --extra curate pyproject.toml > $(LOWEST)/bounds.txt
	$(BIN)/uv pip install --quiet --python $(LOWEST) --constraint $(LOWEST)/bounds.txt --editable '.[s3,gcs,wandb,curate,bench,dev]'
	$(LOWEST)/bin/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(TESTS)

test-store: install
	$(PYTEST) -m store

# A crash under Wine exits with status 0, so pytest must also leave its report.
test-windows: install
	tests/windows/install build/windows
	rm -f build/windows/report.xml
	build/windows/python -m pytest -p no:cacheprovider --junitxml build/windows/report.xml @tests/windows/selection.txt
	grep --quiet 'errors="0" failures="0"' build/windows/report.xml
	$(PYTEST) -m wine tests/windows

test-slow: install
	$(PYTEST) -m slow

test-real-size: install
	$(PYTEST) -m real_size --capture no tests/real_size

test-gpu: install
	$(PYTEST) -m gpu tests/gpu

bench: install
	$(BIN)/python -m benchmarks
	$(if $(MUSUBI_TUNER),$(BIN)/python -m benchmarks.musubi cpu)
	$(if $(MUSUBI_TUNER),$(BIN)/python -m benchmarks.whole_job cpu)

bench-gpu: install
	$(BIN)/python -m benchmarks.gpu
	$(if $(MUSUBI_TUNER),for row in hunyuan-80 hunyuan-24 wan-80 wan-24; do $(BIN)/python -m benchmarks.musubi $$row || exit; done)
	$(if $(MUSUBI_TUNER),for row in wan hunyuan; do $(BIN)/python -m benchmarks.whole_job $$row || exit; done)

docs: install
	$(BIN)/python -m kinoloom.app.reference docs
