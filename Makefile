CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))
CREATE_PREFIX = "$(CONDA)" create --quiet --yes --override-channels --channel conda-forge
PYTHON_VERSION := $(shell cat .python-version)
PYTHON := .venv/bin/python
SITE_PACKAGES := .venv/lib/python$(PYTHON_VERSION)/site-packages
IMPORT_HOOK := $(SITE_PACKAGES)/_clipgap_compat
READY := .venv/.ready

.PHONY: env demo lint test test-all

env: $(IMPORT_HOOK).pth

# conda-forge has no detectron2 for this Python and PyTorch. clipgap needs only its Python files, so
# a build for Python 3.12 goes into a separate prefix, without dependencies, and is symlinked.
$(READY): .python-version pyproject.toml setup.py
	$(if $(CONDA),,$(error Install micromamba, mamba or conda first: detectron2 comes from conda-forge))
	rm -rf .venv
	$(CREATE_PREFIX) --prefix "$(CURDIR)/.venv" python=$(PYTHON_VERSION) pip
	$(CREATE_PREFIX) --prefix "$(CURDIR)/.venv/opt/detectron2" --no-deps 'detectron2=0.6=cpu_py312*'
	ln -s ../../../opt/detectron2/lib/python3.12/site-packages/detectron2 $(SITE_PACKAGES)/
	$(PYTHON) -m pip install --quiet --editable '.[dev]'
	touch $@

# Installs the import hook at interpreter start-up, for programs that import detectron2 first.
$(IMPORT_HOOK).pth: clipgap/utils/compat.py $(READY)
	cp $< $(IMPORT_HOOK).py
	echo 'import _clipgap_compat; _clipgap_compat.install_import_hook()' > $@

demo: env
	$(PYTHON) -m clipgap demo --output output/demo

lint: env
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

test: lint
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -m 'not slow' --numprocesses auto --maxprocesses 4

test-all: test
	$(PYTHON) -m pytest -m slow
