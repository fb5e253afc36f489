# `make serve` and `make test` create the environment and build by themselves.
PYTHON ?= python3
VENV ?= .venv
MODEL ?= ibm-granite/granite-4.0-350m
CLIENTS ?= $(VENV)/clients
TRANSFORMERS ?= $(VENV)/transformers
OLDEST ?= $(VENV)/oldest
BIN := $(VENV)/bin
NATIVE := $(wildcard $(addprefix cism_core/native/,*.pyx *.pxd *.h isa/* layers/*.pyx layers/*.pxd build.py))

.PHONY: serve test lint profile peer quality bench cold-start soak soak-library fuzz harm cluster test-clients test-console test-cluster
.PHONY: test-emulated test-gguf test-install test-oldest test-published test-transformers sanitize wheel clean

serve: $(VENV)/.built
	$(BIN)/cism serve $(MODEL) $(ARGS)

# Most tests use one core, so the files are dealt to two processes. ARGS="-n 0" runs them in one.
test: $(VENV)/.extra-test
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

test-clients: $(VENV)/.built $(CLIENTS)/.installed $(VENV)/node/node_modules
	CISM=$(abspath $(BIN))/cism NODE_CLIENTS=$(abspath $(VENV))/node $(CLIENTS)/bin/pytest --confcutdir=tests/clients tests/clients $(ARGS)

# transformers needs the older line of tokenizers, so the text tests run again on that.
test-transformers: $(VENV)/.built $(TRANSFORMERS)/.installed
	PYTHONPATH="$(CURDIR)" $(TRANSFORMERS)/bin/pytest tests/text tests/beside_transformers $(ARGS)

# Needs the cross-compiler, QEMU and SIMDe that .ci/run installs.
test-emulated: $(VENV)/.extra-test
	$(BIN)/pytest tests/emulated $(ARGS)

# Downloads models of a few GB each.
test-published: $(VENV)/.extra-test
	$(BIN)/pytest tests/published $(ARGS)

test-gguf: $(VENV)/.extra-test
	$(BIN)/pytest tests/gguf $(ARGS)

test-install: wheel $(VENV)/.extra-test
	$(BIN)/pytest tests/install $(ARGS)

# Builds and tests with the oldest version of each requirement that pyproject.toml admits.
test-oldest: $(VENV)/.built
	rm -rf $(OLDEST)
	$(PYTHON) -m venv $(OLDEST)
	$(list-requirements) | sed 's/>=/==/' > $(OLDEST)/requirements.txt
	$(call list-extra,test) >> $(OLDEST)/requirements.txt
	$(OLDEST)/bin/pip install --quiet --requirement $(OLDEST)/requirements.txt
	$(OLDEST)/bin/pip install --quiet --no-deps --no-build-isolation --target $(OLDEST)/cism .
	$(OLDEST)/bin/pytest --override-ini "pythonpath=$(OLDEST)/cism ." $(ARGS)

# Leaves the sdist, and a wheel built from it that carries its own OpenMP, in dist/. Linux only.
wheel: $(VENV)/.extra-wheel
	rm -rf dist
	$(BIN)/python -m build --quiet
	mkdir -p build && mv dist/*.whl build/
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --wheel-dir dist build/*.whl
	rm build/*.whl

# Every kernel and precision, on the families whose sizes are the most awkward.
SANITIZED := not real_model and not close_to_fp32 and (not chunk_sizes or int8 and not fp32)
SANITIZED += and (not every_family or mistral or (gpt2 or sections) and int8)

# Builds a second copy, so the modules in place stay fast. Needs GCC's sanitizer libraries.
sanitize: $(VENV)/.extra-test
	rm -rf build/sanitize
	CISM_SANITIZE=1 $(BIN)/pip install --quiet --no-deps --target build/sanitize .
	CISM_SANITIZE=1 ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc \
		LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so.6)" \
		$(BIN)/pytest --override-ini "pythonpath=build/sanitize ." --capture=sys \
		tests/native -k "$(SANITIZED)" $(ARGS)

lint: $(VENV)/.extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(abspath $(BIN)):$$PATH" cython-lint $(filter %.pyx %.pxd,$(NATIVE))
	$(BIN)/mypy

profile: $(VENV)/.built
	@$(BIN)/python -m bench.profile $(call options,MODEL PRECISION KERNEL THREADS) $(ARGS)

# Passes on each of these variables that the caller set: ROUNDS=5 becomes --rounds 5, and JSON=1 --json.
given = $(filter command% environment,$(origin $(1)))
options = $(foreach name,$(1),$(if $(call given,$(name)),--$(shell echo $(name) | tr A-Z a-z) $($(name))))
json = $(if $(filter-out 0,$(JSON)),--json)

# PEER=llama.cpp or PEER=openvino sets up that one alone.
peer: $(VENV)/.built
	@$(if $(filter openvino,$(PEER)),,$(BIN)/python -m bench.peer $(call options,MODEL JOBS))
	@$(if $(filter llama.cpp,$(PEER)),,$(BIN)/python -m bench.openvino_peer $(call options,MODEL))

bench: $(VENV)/.built
	@$(BIN)/python -m bench.speed $(call options,MODEL PRECISION WORKLOAD ROUNDS THREADS PEER FLASH BASE KERNEL KV SPECULATION DRAFT) $(json) $(ARGS)

soak: $(VENV)/.built
	@$(BIN)/python -m tests.stress.soak $(call options,MODEL DURATION CLIENTS) $(ARGS)
	@$(BIN)/python -m tests.stress.library --duration 60

soak-library: $(VENV)/.built
	@$(BIN)/python -m tests.stress.library $(call options,MODEL DURATION CLIENTS) $(ARGS)

cold-start: $(VENV)/.built
	@$(BIN)/python -m bench.cold_start $(call options,MODEL ROUNDS THREADS) $(ARGS)

fuzz: $(VENV)/.extra-test
	@$(BIN)/python -m tests.stress.fuzz $(call options,MODEL DURATION SEED) $(ARGS)

# Linux only.
harm: $(VENV)/.built
	@$(BIN)/python -m tests.stress.harm $(call options,MODEL CASES) $(ARGS)

cluster: $(VENV)/.extra-cluster
	$(BIN)/cism cluster $(MODEL) $(ARGS)

# Needs Chromium on PATH, or named by CHROMIUM=.
test-console: $(VENV)/.extra-test $(VENV)/.extra-test-console
	$(BIN)/pytest tests/console $(ARGS)

# Needs nginx on PATH.
test-cluster: $(VENV)/.extra-test $(VENV)/.extra-cluster
	$(BIN)/pytest tests/cluster $(ARGS)

quality: $(VENV)/.built
	@$(BIN)/python -m bench.quality $(call options,MODEL PRECISION KV BASE THREADS FORMATS KIND TEXT WINDOWS CONTEXT) $(json) $(ARGS)

clean:
	rm -rf $(VENV) build dist *.egg-info cism_core/native/*.so cism_core/native/layers/*.so

$(VENV)/.built: pyproject.toml $(NATIVE)
	$(if $(shell command -v $(firstword $(CC))),,$(error No C compiler was found as '$(CC)': install one (apt install build-essential, or xcode-select --install), or name it with CC=))
	$(if $(shell $(PYTHON) -c 'import sys; print("yes" * (sys.version_info >= (3, 11)))' 2>/dev/null),,$(error '$(PYTHON)' is not Python 3.11 or later: name one with PYTHON=))
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

list-requirements = $(BIN)/python -c 'import tomllib; file = tomllib.load(open("pyproject.toml", "rb")); print(*file["build-system"]["requires"], *file["project"]["dependencies"], sep="\n")'
list-extra = $(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["$(1)"], sep="\n")'

# Adds one of pyproject.toml's extras, without building again.
$(VENV)/.extra-%: $(VENV)/.built
	$(call list-extra,$*) > $@.txt
	$(BIN)/pip install --quiet --requirement $@.txt
	mv $@.txt $@

# The clients pin their own libraries, so they get their own environment, and reach the server over HTTP.
$(CLIENTS)/.installed: $(VENV)/.built
	test -x $(CLIENTS)/bin/pip || $(PYTHON) -m venv $(CLIENTS)
	$(call list-extra,test-clients) > $@.txt
	$(CLIENTS)/bin/pip install --quiet --requirement $@.txt
	mv $@.txt $@

$(VENV)/node/node_modules: tests/clients/node/package.json
	mkdir -p $(@D) && cp $< $(@D) && cd $(@D) && npm install --no-audit --no-fund && touch node_modules

# CISM's requirements and transformers, resolved together. CISM itself is read from here, as it was built.
$(TRANSFORMERS)/.installed: pyproject.toml | $(VENV)/.built
	test -x $(TRANSFORMERS)/bin/pip || $(PYTHON) -m venv $(TRANSFORMERS)
	$(list-requirements) > $@.txt
	$(call list-extra,test-transformers) >> $@.txt
	$(TRANSFORMERS)/bin/pip install --quiet --no-compile --requirement $@.txt
	mv $@.txt $@
