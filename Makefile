# Any Python will do here: it only installs uv, which finds or fetches the one in .python-version.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
UV = .uv/bin/uv
VERSION := $(shell cat .python-version)
INTERPRETER = $(BIN)/python$(VERSION)
INSTALL = $(UV) pip install -q -p $(INTERPRETER)
PLUGINS = $(patsubst %/pyproject.toml,%,$(wildcard plugins/*/pyproject.toml))

# Container images often set this, and the tests would compile each import in hundreds of processes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-fast lint

demo: $(VENV)/.demo
	$(BIN)/cellflow demo

# Three workers fill two cores, since many tests wait. Pools of BLAS threads would only spin.
test: $(VENV)/.test
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder

test-fast: $(VENV)/.test
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile -m "not slow" tests

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(UV):
	$(PYTHON) -m venv .uv
	.uv/bin/pip install -q uv

$(INTERPRETER): | $(UV)
	$(UV) venv -q --clear --seed -p $(VERSION) $(VENV) || \
		{ echo "cellflow needs Python $(VERSION). Put python$(VERSION) on the PATH, and try again."; exit 1; }

$(VENV)/.demo: pyproject.toml | $(INTERPRETER)
	$(BIN)/pip install -q -e ".[demo]"
	touch $@

$(VENV)/.test: pyproject.toml $(PLUGINS:%=%/pyproject.toml) | $(INTERPRETER) $(UV)
	$(INSTALL) -e ".[test,lint]" $(PLUGINS:%=-e %) -e "plugins/cellflow-deep[cellpose,stardist]"
	touch $@
