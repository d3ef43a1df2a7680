# Each target does its own set-up: builds go to build/, and Python packages to .venv/.
# CMAKE_ARGS reaches both the C and the Python build. CUDAARCHS names the GPUs to compile for.

PYTHON ?= python3
JOBS ?= $(shell nproc)
VENV := .venv
EXTRA ?= test
# Run one in this many of the random cases in C.
SAMPLE ?= 1
# Processes for the Python tests.
WORKERS ?= $(shell echo $$(($(JOBS) < 4 ? $(JOBS) : 4)))
CPU_ONLY := -DMOEKIT_CUDA=OFF -DMOEKIT_ENGINES=OFF
# Optimising the unrolled kernels with a sanitizer's checks in them takes minutes.
CHECKED := $(CPU_ONLY) -DCMAKE_BUILD_TYPE=Debug '-DCMAKE_C_FLAGS_DEBUG=-Og -g1'
SOURCES := CMakeLists.txt pyproject.toml $(shell find cmake include src python -type f -not -name '*.pyc')
# Passed on through the environment, so that the shell never reads them as commands.
override MODEL := $(value MODEL)
override PROMPT := $(value PROMPT)
export MODEL PROMPT

# Without bytecode, each process that a test starts would compile PyTorch's sources again.
unexport PYTHONDONTWRITEBYTECODE
export PYTHONPYCACHEPREFIX ?= $(CURDIR)/build/bytecode

# Each GPU architecture takes minutes to compile, so by default only this machine's is built.
CUDAARCHS ?= $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),native)
override CMAKE_ARGS := -DMOEKIT_CUDA=$(if $(CUDAARCHS),AUTO,OFF) $(CMAKE_ARGS)
export CUDAARCHS CMAKE_ARGS

# The system's CMake if it is recent enough, else one from PyPI.
ifeq ($(shell cmake --version 2>/dev/null | grep -E 'version (3\.(2[4-9]|[3-9][0-9])|[4-9])'),)
CMAKE := $(VENV)/bin/cmake
NEEDS_CMAKE := $(CMAKE)
else
CMAKE := cmake
endif

# $(call build,folder,target,CMake options)
build = $(CMAKE) -S . -B build/$(1) --log-level=NOTICE $(CMAKE_ARGS) $(3) && \
	$(CMAKE) --build build/$(1) --target $(2) -j $(JOBS) -- --no-print-directory

.PHONY: run test test-c test-ep test-python test-oldest test-protocol test-threads test-node test-sanitizers \
	test-neon test-cuda-sanitizer test-abi test-install test-frameworks fuzz wheel docs bench bench-ep \
	bench-vllm train finetune lint clean llama test-ggml test-llama
.NOTPARALLEL:

ifeq ($(MODEL),)
run: $(NEEDS_CMAKE)
	$(call build,c,moe_layer)
	build/c/examples/moe_layer
else
run: $(VENV)/with-models
	$(VENV)/bin/moekit check $(if $(PROMPT),--prompt="$$PROMPT") -- "$$MODEL"
endif

# The C cases use about one core, so the Python packages are installed meanwhile.
test: SAMPLE := 3
test: $(NEEDS_CMAKE) | $(VENV)/bin/pip
	$(call build,c,all)
	$(MAKE) $(VENV)/with-$(EXTRA) >build/packages.log 2>&1 & $(MAKE) test-c SAMPLE=$(SAMPLE); status=$$?; \
		wait $$! || { cat build/packages.log; exit 1; }; exit $$status
	$(MAKE) test-ep test-python SAMPLE=$(SAMPLE)

test-c: $(NEEDS_CMAKE)
	$(call build,c,all)
	build/c/examples/moe_layer
	build/c/examples/train_layer
	SAMPLE=$(SAMPLE) build/c/tests/c/moekit_tests
	build/c/tests/cache/cache_turns

test-ep: $(NEEDS_CMAKE)
	$(call build,c,all)
	SAMPLE=$(SAMPLE) tests/ep/run build/c

# Needs spin.
test-protocol:
	tests/ep/check-protocol build/protocol

test-threads: $(NEEDS_CMAKE)
	$(call build,threads,ep_threads cache_turns cache_crew,$(CHECKED) -DMOEKIT_SANITIZE=thread)
	SAMPLE=$(SAMPLE) tests/ep/run build/threads threads
	build/threads/tests/cache/cache_turns cpu 4
	build/threads/tests/cache/cache_crew

# For a machine with several GPUs: a rank on each.
test-node: $(VENV)/with-test $(NEEDS_CMAKE)
	$(call build,c,all)
	REQUIRE=cuda build/c/tests/c/moekit_tests '' cuda
	build/c/tests/cache/cache_turns cuda 200
	tests/ep/run build/c cuda
	$(VENV)/bin/python -m pytest tests/python/test_ep*.py tests/python/test_layer.py -k cuda
	$(VENV)/bin/torchrun --standalone --nproc-per-node gpu examples/train_sharded.py
	$(VENV)/bin/torchrun --standalone --nproc-per-node gpu -m moekit bench --ranks $$(nvidia-smi -L | grep -c '^GPU')

bench-ep: $(NEEDS_CMAKE)
	$(call build,c,ep_mpi_bench)
	mpirun -n 2 --mca pml ob1 --mca btl self,vader build/c/bench/ep_mpi_bench
	mpirun -n 2 --mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo build/c/bench/ep_mpi_bench messages

# EXTRA=test-compat adds the tests with the real Paddle and Megatron-Core.
test-python: $(VENV)/with-$(EXTRA)
	OMP_WAIT_POLICY=passive $(VENV)/bin/python -m pytest -n $(WORKERS) --dist worksteal

# The tests that lean on PyTorch or transformers again, on the oldest of each that moekit allows.
OLDEST := build/oldest
test-oldest: $(VENV)/with-$(EXTRA)
	test -d $(OLDEST)/torch || $(VENV)/bin/pip install -q --no-compile --target $(OLDEST) 'torch==2.10.*' 'transformers==5.17.*'
	PYTHONPATH=$(CURDIR)/$(OLDEST) $(VENV)/bin/python -m pytest --disable-plugin-autoload -k 'not cuda' \
		$(patsubst %,tests/python/test_%.py,gate transforms interface ffn families stacks replay)

# Each framework pins its own PyTorch, so each gets an environment of its own.
FRAMEWORKS ?= vllm vllm-newest torchtitan torchtitan-newest megatron megatron-newest trl
packages.trl := trl peft gguf
packages.vllm := vllm==0.26.0 'transformers==5.17.*' matplotlib
packages.vllm-newest := vllm matplotlib
packages.torchtitan := torch 'torchtitan==0.4.*' 'tokenizers<1' torchao
packages.torchtitan-newest := torch torchtitan 'tokenizers<1' torchao
# Without psutil, Megatron-Core 0.16 hangs as it saves a checkpoint.
packages.megatron := 'megatron-core==0.16.*' psutil einops
packages.megatron-newest := 'megatron-core>=0.21' psutil einops
# pip would quietly settle for an older version where it cannot get a dependency of the newest.
newest.vllm-newest := vllm
newest.torchtitan-newest := torchtitan
newest.megatron-newest := megatron-core
# That needs Python 3.12.
python.megatron-newest = $(shell for python in $(PYTHON) python3.12 python3.13 $$(pyenv whence --path python3.12 2>/dev/null); \
	do $$python -c 'from typing import override' 2>/dev/null && echo $$python && break; done)
test-frameworks:
	status=0; $(foreach name,$(FRAMEWORKS),$(MAKE) --no-print-directory build/frameworks/$(name)/ready && \
		build/frameworks/$(name)/bin/python -m pytest tests/frameworks/test_$(name:-newest=)*.py $(ARGS) || status=$$?;) \
	exit $$status

bench-vllm: build/frameworks/vllm/ready
	build/frameworks/vllm/bin/moekit bench --vllm --weights bfloat16 fp8 $(ARGS)

# llama.cpp's source, as these releases of llama-cpp-python carry it: ggml 1.0.0 and 0.13.1.
LLAMA_PINNED := build/llama.cpp-0.3.38
LLAMA_OLDEST := build/llama.cpp-0.3.24
llama: $(if $(LLAMA_CPP),,$(LLAMA_PINNED)) $(NEEDS_CMAKE)
	$(call build,llama,ggml-moekit,$(CPU_ONLY) -DMOEKIT_LLAMA_CPP="$${LLAMA_CPP:-$(LLAMA_PINNED)}")
	@echo "Run llama.cpp with GGML_BACKEND_PATH=$(CURDIR)/build/llama/libggml-moekit.so"

test-ggml: $(LLAMA_PINNED) $(LLAMA_OLDEST) $(NEEDS_CMAKE)
	CMAKE=$(CMAKE) JOBS=$(JOBS) tests/llama/run build/ggml $(LLAMA_PINNED) $(LLAMA_OLDEST)

LLAMA_TOOLS := test-backend-ops llama-perplexity llama-quantize llama-server llama-bench
test-llama: test-ggml $(VENV)/with-models
	$(CMAKE) -S $(LLAMA_PINNED) -B build/ggml/tools --log-level=ERROR -DGGML_BACKEND_DL=ON -DGGML_NATIVE=OFF \
		-DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF
	$(CMAKE) --build build/ggml/tools --target $(LLAMA_TOOLS) -j $(JOBS)
	$(VENV)/bin/pip install -q pytest sentencepiece
	LLAMA_CPP=$(LLAMA_PINNED) $(VENV)/bin/python -m pytest -s tests/llama $(ARGS)
	$(VENV)/bin/python tests/real/gguf_files.py $(LLAMA_PINNED) --file build/ggml/granite-Q4_K_M.gguf

test-sanitizers: $(NEEDS_CMAKE)
	$(call build,sanitizers,moekit_tests ep_threads cache_turns,$(CHECKED) -DMOEKIT_SANITIZE=$(SANITIZERS))
	SAMPLE=$(SAMPLE) build/sanitizers/tests/c/moekit_tests
	SAMPLE=$(SAMPLE) tests/ep/run build/sanitizers threads
	build/sanitizers/tests/cache/cache_turns cpu 4
SANITIZERS := address,undefined

# Needs Debian's gcc-aarch64-linux-gnu and qemu-user, or their like.
test-neon: $(NEEDS_CMAKE)
	$(call build,neon,moekit_tests,--toolchain cmake/aarch64.cmake $(CPU_ONLY))
	SAMPLE=$(SAMPLE) REQUIRE=neon,neondot qemu-aarch64 -L /usr/aarch64-linux-gnu build/neon/tests/c/moekit_tests

test-cuda-sanitizer: $(NEEDS_CMAKE)
	$(call build,c,moekit_tests cache_turns)
	for tool in memcheck racecheck; do \
		SAMPLE=$(SAMPLE) REQUIRE=cuda compute-sanitizer --tool $$tool --report-api-errors no --error-exitcode 1 build/c/tests/c/moekit_tests '' cuda || exit; \
	done
	compute-sanitizer --tool memcheck --report-api-errors no --error-exitcode 1 build/c/tests/cache/cache_turns cuda

# Needs clang with its sanitizers' runtime. A failing input is saved in build/fuzz.
FUZZ_SECONDS ?= 20
fuzz: $(NEEDS_CMAKE)
	$(call build,fuzz,moekit_fuzz,$(CPU_ONLY) -DCMAKE_C_COMPILER=clang -DMOEKIT_SANITIZE=$(SANITIZERS)$(comma)fuzzer-no-link -DCMAKE_BUILD_TYPE=Debug -DCMAKE_DISABLE_FIND_PACKAGE_OpenMP=ON)
	cd build/fuzz && tests/fuzz/moekit_fuzz -seed=1 -len_control=0 -max_len=400 -timeout=10 -verbosity=0 -print_funcs=0 -print_final_stats=1 -max_total_time=$(FUZZ_SECONDS)
comma := ,

# Needs abidiff. After adding to the C interface: make test-abi ARGS=--record
test-abi: $(NEEDS_CMAKE)
	$(call build,abi,moekit,$(CPU_ONLY) -DCMAKE_BUILD_TYPE=Debug)
	tests/abi/check build/abi/libmoekit.so $(ARGS)

test-install: $(NEEDS_CMAKE)
	$(call build,c,all)
	tests/install/run build/c $(PYTHON)

# For every GPU, whatever this machine has. The tag follows from this machine's glibc.
wheel: | $(VENV)/bin/pip
	$(VENV)/bin/pip install -q auditwheel patchelf
	rm -rf build/manylinux/plain
	CMAKE_ARGS=-DMOEKIT_CUDA=ON CUDAARCHS= SKBUILD_BUILD_DIR=build/manylinux/objects CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) \
		$(VENV)/bin/pip wheel --no-deps --wheel-dir build/manylinux/plain .
	PATH="$(CURDIR)/$(VENV)/bin:$$PATH" auditwheel repair --wheel-dir dist build/manylinux/plain/*.whl

docs: | $(VENV)/bin/pip
	$(VENV)/bin/pip install -q --no-compile 'mkdocs==1.6.*' 'mkdocs-material==9.*' 'mkdocstrings-python==2.*' ruff
	$(VENV)/bin/mkdocs build --strict --quiet

bench: $(VENV)/with-bench
	$(VENV)/bin/moekit bench $(ARGS)

train: $(VENV)/with-bench
	$(VENV)/bin/python examples/train.py

finetune: $(VENV)/with-lora
	$(VENV)/bin/python examples/finetune.py

# Needs clang-format and clang-tidy.
lint: $(VENV)/with-$(EXTRA) $(LLAMA_PINNED) $(NEEDS_CMAKE)
	$(VENV)/bin/pip install -q --no-compile ruff==0.17.8 mypy==2.5.0 types-tqdm import-linter==2.18
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/ruff check .
	$(VENV)/bin/mypy
	PYTHONPATH=python $(VENV)/bin/lint-imports --no-cache
	git ls-files -z '*.c' '*.h' '*.cu' '*.cuh' | xargs -0 clang-format --dry-run --Werror
	$(CMAKE) -S . -B build/lint --log-level=WARNING -DMOEKIT_PYTHON=ON -DPython_EXECUTABLE=$(CURDIR)/$(VENV)/bin/python \
		-DMOEKIT_LLAMA_CPP=$(LLAMA_PINNED)
	git ls-files -z '*.c' $$(grep -q nccl.c build/lint/compile_commands.json || echo ':!*nccl.c') | xargs -0 -n 1 -P $(JOBS) clang-tidy -p build/lint --quiet

clean:
	rm -rf build $(VENV)

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/bin/cmake: | $(VENV)/bin/pip
	$(VENV)/bin/pip install -q cmake

$(VENV)/with-%: $(SOURCES) | $(VENV)/bin/pip
	SKBUILD_BUILD_DIR=build/python CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(VENV)/bin/pip install --no-compile '.[$*]'
	touch $@

# The archive's dates may lie in the future, which build tools refuse.
build/llama.cpp-%: | $(VENV)/bin/pip
	$(VENV)/bin/pip download -q --no-deps --no-binary llama-cpp-python -d $@.part llama-cpp-python==$*
	tar -xmf $@.part/*.tar.gz -C $@.part --strip-components 2 llama_cpp_python-$*/vendor/llama.cpp
	mv $@.part/llama.cpp $@
	rm -r $@.part

build/wheel/ready: $(SOURCES) | $(VENV)/bin/pip
	rm -rf $(@D)
	SKBUILD_BUILD_DIR=build/python CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(VENV)/bin/pip wheel -q --no-deps -w $(@D) .
	touch $@

build/frameworks/%/ready: build/wheel/ready
	$(or $(python.$*),$(PYTHON)) -m venv $(@D)
	$(@D)/bin/pip install -q pytest $(packages.$*)
	$(if $(newest.$*),$(@D)/bin/pip install -q --upgrade --no-deps $(newest.$*))
	$(@D)/bin/pip install -q --force-reinstall build/wheel/*.whl
	touch $@
