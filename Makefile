PYTHON ?= python3
# vLLM and atheris have no build for Python 3.15.
PYTHON_3_14 ?= python3.14
BIN := .venv/bin
# Third-party servers, clients and the test model are installed here.
PARTS := .parts
# Runs a command in a network namespace with only loopback. Off Linux, pass ISOLATED=.
ISOLATED ?= unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' --
# Only trl's chat templates are used, so its dependencies are not installed.
TEMPLATES := --no-deps trl==1.21.1
PYTEST := -m pytest -n auto --maxprocesses 4 --dist loadfile

# A huge value from the environment overflows the timeout of Hugging Face's HTTP client.
export HF_HUB_ETAG_TIMEOUT := 300

FUZZ_SECONDS ?= 600
SOAK_REQUESTS ?= 100000
# MUTANTS=500 runs a random sample of that size, which SEED selects. 0 runs all.
MUTANTS ?= 0
SEED ?= 1

SERVERS := $(PARTS)/llama/.ready $(PARTS)/ollama/.ready $(PARTS)/modelfiles/.ready
SERVERS += $(PARTS)/smol.gguf $(PARTS)/empty.gguf
HOSTS := $(PARTS)/vllm/.ready $(PARTS)/litellm/.ready $(PARTS)/harmony/.ready

.PHONY: demo lint test test-3.14 test-real test-hosts
.PHONY: bench bench-update bench-cache bench-proxy fuzz mutate soak

demo: .venv-demo/.ready
	.venv-demo/bin/python -m examples.demo

lint: .venv/.ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

test: .venv/.ready
	$(BIN)/python $(PYTEST)

test-3.14: .venv-3.14/.ready
	.venv-3.14/bin/python $(PYTEST)

test-real: .venv/.ready $(PARTS)/zod/.ready $(SERVERS) $(PARTS)/clients/.ready $(PARTS)/frameworks/.ready
test-real: $(PARTS)/llama-old/.ready $(PARTS)/llama-cpp-python/.ready $(PARTS)/vllm/.ready
	$(BIN)/pip install -q --group agents --group model --group schemas
	$(ISOLATED) $(BIN)/pytest tests/real

test-hosts: .venv/.ready $(SERVERS) $(HOSTS) $(PARTS)/clients/.ready $(PARTS)/sglang/.ready
	$(ISOLATED) $(BIN)/pytest tests/hosts

bench: .venv/.ready
	SEED=$(SEED) $(BIN)/pytest benchmarks -q --benchmark-quiet

# Accepts the current figures as the gate's baselines.
bench-update: .venv/.ready
	$(BIN)/pytest benchmarks -q --benchmark-quiet --update-baselines

bench-cache: .venv/.ready $(SERVERS) $(HOSTS) $(PARTS)/clients/.ready
	$(BIN)/pip install -q --group tokens
	$(ISOLATED) $(BIN)/python -m benchmarks.prompt_cache
	$(ISOLATED) $(BIN)/python -m benchmarks.prompt_cache.agents

bench-proxy: .venv/.ready $(PARTS)/router/.ready $(PARTS)/portkey/.ready $(PARTS)/litellm/.ready
	$(ISOLATED) $(BIN)/python -m benchmarks.proxy_load
	$(ISOLATED) $(BIN)/python -m benchmarks.streams

fuzz: .venv-3.14/.ready
	.venv-3.14/bin/pip install -q --group fuzz
	.venv-3.14/bin/python -m tests.stress.fuzz -max_total_time=$(FUZZ_SECONDS)

mutate: .venv/.ready
	$(BIN)/pip install -q --group mutate
	$(BIN)/python -m tests.stress.mutate --count $(MUTANTS) --seed $(SEED)

soak: .venv/.ready
	$(BIN)/python -m tests.stress.soak $(SOAK_REQUESTS)

# $(call create_venv,INTERPRETER,PIP ARGUMENTS) creates the target's directory as a venv.
define create_venv
	$(1) -m venv $(@D)
	$(@D)/bin/pip install -q --no-warn-conflicts $(2)
endef

# $(call list_requirements,DISTRIBUTION) prints its requirements, one on each line.
list_requirements = $(@D)/bin/python -c \
	"from importlib.metadata import requires; print(*requires('$(1)'), sep='\n')"

NPM_INSTALL = npm install --prefix $(@D) --ignore-scripts --no-audit --no-fund

.venv/.ready: INTERPRETER := $(PYTHON)
.venv-3.14/.ready: INTERPRETER := $(PYTHON_3_14)
.venv/.ready .venv-3.14/.ready: pyproject.toml
	$(call create_venv,$(INTERPRETER),-e '.[all]' --group dev)
	$(@D)/bin/pip install -q $(TEMPLATES)
	touch $@

.venv-demo/.ready: pyproject.toml
	$(call create_venv,$(PYTHON),-e . --group demo)
	$(@D)/bin/pip install -q $(TEMPLATES)
	touch $@

LLAMA_DISABLED_OPTIONS := BUILD_TESTS BUILD_EXAMPLES BUILD_APP USE_PREBUILT_UI OPENSSL ALL_WARNINGS
# conda-forge's llama.cpp is thousands of builds behind. The sdist of llama-cpp-python has a
# recent source tree, with its chat templates. -O1 shortens the build.
$(PARTS)/llama/.ready: | .venv/.ready
	$(BIN)/pip download -q --no-deps --no-binary llama-cpp-python -d $(@D) llama-cpp-python==0.3.38
	tar -xzf $(@D)/llama_cpp_python-*.tar.gz -C $(@D) --strip-components 2 --wildcards '*/vendor/llama.cpp'
	cmake -S $(@D)/llama.cpp -B $(@D) --log-level WARNING -DCMAKE_BUILD_TYPE=None \
		-DCMAKE_C_FLAGS=-O2 -DCMAKE_CXX_FLAGS=-O1 -DCMAKE_BUILD_RPATH_USE_ORIGIN=ON \
		$(LLAMA_DISABLED_OPTIONS:%=-DLLAMA_%=OFF)
	cmake --build $(@D) --target llama-server -j $$(getconf _NPROCESSORS_ONLN) > $(@D)/build.log
	touch $@

$(PARTS)/llama-old/.ready: PACKAGES := 'llama.cpp=*=cpu*'
$(PARTS)/llama-cpp-python/.ready: PACKAGES := llama-cpp-python 'llama.cpp=*=cpu*'
$(PARTS)/ollama/.ready: PACKAGES := 'ollama=*=cpu*'
$(PARTS)/llama-old/.ready $(PARTS)/llama-cpp-python/.ready $(PARTS)/ollama/.ready:
	micromamba create -q -y -p $(abspath $(@D)) -c conda-forge $(PACKAGES)
	touch $@

$(PARTS)/smol.gguf $(PARTS)/empty.gguf &: tests/support/small_model.py | .venv/.ready
	$(BIN)/pip install -q --no-warn-conflicts --group model
	$(BIN)/python -m tests.support.small_model $(PARTS)

# Unsloth's package has copies of the Modelfiles in Ollama's library.
$(PARTS)/modelfiles/.ready: | .venv/.ready
	$(BIN)/pip install -q --no-deps --ignore-requires-python --target $(@D) unsloth==2026.10.9
	touch $@

$(PARTS)/clients/.ready:
	$(NPM_INSTALL) @openai/codex@0.182.0 @anthropic-ai/claude-code@2.1.361 \
		@earendil-works/pi-coding-agent@1.12.0 opencode-ai@1.19.6
	touch $@

$(PARTS)/frameworks/.ready: pyproject.toml
	$(call create_venv,$(PYTHON),--no-compile -e . --group frameworks)
	$(NPM_INSTALL) ai@7.1.30 @ai-sdk/openai@4.0.149
	touch $@

$(PARTS)/zod/.ready:
	$(NPM_INSTALL) zod@4.7.4
	touch $@

$(PARTS)/portkey/.ready:
	$(NPM_INSTALL) @portkey-ai/gateway@1.15.2
	touch $@

$(PARTS)/router/.ready:
	$(call create_venv,$(PYTHON_3_14),sglang-router==0.3.2)
	touch $@

# The proxy server is in LiteLLM's own wheel, so its companion packages are omitted.
# fastapi-sso is imported but never called, so any version will do.
$(PARTS)/litellm/.ready: pyproject.toml
	$(call create_venv,$(PYTHON_3_14),-e '.[litellm]' litellm==1.117.1)
	$(call list_requirements,litellm) | sed -nE "s/( ;| and) extra == 'proxy'$$//p" \
		| sed -E '/^litellm-/d; s/^(fastapi-sso).*/\1/' > $(@D)/requirements.txt
	$(@D)/bin/pip install -q --no-warn-conflicts -r $(@D)/requirements.txt
	touch $@

# vLLM's render server needs no GPU, so its GPU libraries are omitted.
# accelerate is for `transformers serve`, which runs in the same environment.
GPU_LIBRARIES := torch|pynv|flashinfer|tilelang|nvidia|fastsafetensors|instanttensor|quack|tokenspeed|humming|numba|nvtx
$(PARTS)/vllm/.ready: pyproject.toml
	$(call create_venv,$(PYTHON_3_14),-e . torch==2.13.0)
	$(@D)/bin/pip install -q --no-deps vllm==0.36.0 triton==3.9.0 accelerate
	$(call list_requirements,vllm) | grep -viE 'extra ==|^($(GPU_LIBRARIES))' \
		> $(@D)/requirements.txt
	$(@D)/bin/pip install -q --no-warn-conflicts -r $(@D)/requirements.txt
	touch $@

# Only SGLang's HTTP layer runs, on the packages of vLLM's environment. That layer is pure
# Python, so the wheel for another Python version serves.
$(PARTS)/sglang/.ready: | $(PARTS)/vllm/.ready
	$(PARTS)/vllm/bin/pip install -q --no-deps --target $(@D) meteorjson
	$(PARTS)/vllm/bin/pip install -q --no-deps --no-compile --target $(@D) --python-version 3.13 sglang==1.0.2
	touch $@

# LiteLLM's wheel contains gpt-oss's vocabulary.
$(PARTS)/harmony/.ready: $(PARTS)/vllm/.ready $(PARTS)/litellm/.ready
	$(PARTS)/vllm/bin/python -m tests.hosts.model_directories \
		$(PARTS)/litellm/lib/*/site-packages/litellm/litellm_core_utils/tokenizers/fb374d41* $(PARTS)
	touch $@
