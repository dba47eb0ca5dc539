PYTHON ?= python3
VENV ?= .venv
# Large downloads are kept outside the checkout, so that clones share them.
CACHE ?= $(HOME)/.cache/episode-actors
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# Biome lints and formats the viewer's JavaScript and CSS. Only `make lint` needs it, and npm to install it.
BIOME_VERSION := 2.6.9
BIOME := $(CACHE)/biome-$(BIOME_VERSION)/node_modules/.bin/biome

.PHONY: run test test-all test-heavy test-browser test-lowest lowest-venv real-parts install-checks lint bench peers

run: $(VENV)/.installed
	$(BIN)/episodes run sokoban

test: $(VENV)/.installed-test
	$(BIN)/pytest -q --numprocesses auto --maxprocesses 8 --dist worksteal

test-all: test-heavy test test-browser

HEAVY_TESTS = OMP_NUM_THREADS=1 HF_HUB_DISABLE_TELEMETRY=1 EPISODES_TEST_CACHE=$(CACHE) $(BIN)/pytest -q -m heavy --timeout 600

test-heavy: real-parts
	$(HEAVY_TESTS) --ignore tests/real/viewer

test-browser: $(VENV)/.installed-test-heavy
	$(HEAVY_TESTS) tests/real/viewer

LOWEST_PYTHON = $(BIN)/python -m tools.lowest_versions $(CACHE)/lowest
LOWEST_TESTS ?= $(addprefix tests/,engine hooks runs models policies cli service)

# The core of the light tests, on the lowest versions that pyproject.toml allows.
test-lowest: | $(BIN)/python
	python=$$($(LOWEST_PYTHON)) && PYTHONPATH="$(CURDIR)" "$$python" -m pytest -q -p no:cacheprovider $(LOWEST_TESTS)

lowest-venv: | $(BIN)/python
	$(LOWEST_PYTHON)

real-parts: $(VENV)/.installed-test-heavy $(CACHE)/smollm2.gguf $(CACHE)/llama/bin/llama-server
real-parts: $(CACHE)/synth-ai-0.2.14 $(CACHE)/synth-ai-0.4.12 $(CACHE)/openenv/.installed
real-parts: $(CACHE)/agents/.installed $(CACHE)/verl

# All that the checks need, so that they can then run side by side.
install-checks: real-parts lowest-venv $(VENV)/.installed-test $(VENV)/.installed-lint $(BIOME)

$(BIOME):
	npm install --prefix $(CACHE)/biome-$(BIOME_VERSION) --silent --no-audit --no-fund --ignore-scripts @biomejs/biome@$(BIOME_VERSION)

lint: $(VENV)/.installed-lint $(BIOME)
	$(BIOME) ci --error-on-warnings
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed-bench
	$(BIN)/python -m bench

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: try make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(INSTALL) -e '.[fast]'
	@touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(INSTALL) -e '.[$*]'
	@touch $@

$(CACHE)/smollm2.gguf: | $(BIN)/python
	$(INSTALL) gguf huggingface_hub numpy
	mkdir -p $(CACHE)
	HF_HUB_DISABLE_TELEMETRY=1 $(BIN)/python tools/smollm_gguf.py $@.part
	mv $@.part $@

# Only its task-app client is used, which needs none of its many dependencies beyond those installed.
$(CACHE)/synth-ai-%: | $(BIN)/python
	rm -rf $@.part
	$(INSTALL) --no-deps --target $@.part synth-ai==$*
	mv $@.part $@

# verl needs an older transformers. Its tests put this folder before the venv, which has the rest.
$(CACHE)/verl: | $(BIN)/python
	rm -rf $@.part
	$(INSTALL) --no-deps --target $@.part verl==0.9.1 'transformers<5.11' 'tokenizers<0.23' 'huggingface-hub<2' \
		'tensordict<=0.10' 'pyvers<0.2' hydra-core 'omegaconf<2.4' 'antlr4-python3-runtime==4.9.*' codetiming peft \
		'kernels<0.13' torchdata TransferQueue pyzmq msgspec prometheus-client cachetools
	mv $@.part $@

# A venv of its own, with only what its server and client import: no gradio and no hub.
$(CACHE)/openenv/.installed: | $(BIN)/python
	$(BIN)/python -m venv --clear --without-pip $(@D)
	$(BIN)/python -m pip --python $(@D)/bin/python install --quiet fastapi uvicorn websockets requests 'fastmcp>=3,<4'
	$(BIN)/python -m pip --python $(@D)/bin/python install --quiet --no-deps openenv==0.10.0
	@touch $@

# Other people's agents, in a venv and an npm folder of their own. No package's install script is run.
$(CACHE)/agents/.installed: | $(BIN)/python
	$(BIN)/python -m venv --clear --without-pip $(@D)
	$(BIN)/python -m pip --python $(@D)/bin/python install --quiet anthropic openai openai-agents langgraph langchain-openai mini-swe-agent
	npm install --prefix $(@D) --silent --no-audit --no-fund --ignore-scripts @openai/codex opencode-ai
	ln -sf ../node_modules/.bin/codex "$$(ls -d $(@D)/node_modules/opencode-*/bin/opencode | head -n 1)" $(@D)/bin
	@touch $@

$(CACHE)/llama/bin/llama-server:
	@if command -v llama-server >/dev/null; then \
		mkdir -p $(@D) && ln -sf "$$(command -v llama-server)" $@; \
	elif command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix $(CACHE)/llama --override-channels -c conda-forge 'llama.cpp=*=cpu*'; \
	else \
		echo "The heavy tests need llama-server, or micromamba to install it; put either on PATH." >&2; exit 1; \
	fi

peers: $(CACHE)/peers/verifiers $(CACHE)/peers/inspect

PEER_PYTHON ?= python3.12
PEER_verifiers := verifiers==0.4.0 aiohttp orjson uvloop
PEER_inspect := inspect-ai==0.3.298 openai

$(CACHE)/peers/%:
	$(PEER_PYTHON) -m venv $@ && $@/bin/python -m pip install --quiet $(PEER_$*) || { rm -rf $@; exit 1; }
