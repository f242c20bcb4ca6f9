# The front door. Everything is installed in .venv and built in build/.
PYTHON ?= python3
PROMPT ?= Why is the sky blue?
JOBS ?= 2
FUZZ_SECONDS ?= 1200
MODELS ?= qwen3
PIP_FLAGS ?= -q
# The GPUs to build for: `present`, `none`, or architectures such as `80;90a`.
GPUS ?= $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),present,none)
CUDA_ARGS := -DRAPT_CUDA=$(if $(filter none,$(GPUS)),OFF,ON) -DRAPT_CUDA_ARCHITECTURES=$(filter-out none present,$(GPUS))
BIN := .venv/bin
SOURCES := CMakeLists.txt pyproject.toml $(shell find include src python providers cmake bench -type f -not -name '*.pyc')
C_FILES := $(shell find include src python providers tests examples -name '*.[ch]' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: run test c sanitized lint format gpu-check install-check neon-check sm80-check ffi-check vllm-check fuzz wheel always

run: .venv/installed
	$(BIN)/rapt generate --compare "$$PROMPT"
export PROMPT

test: .venv/installed sanitized
	$(BIN)/ctest --test-dir build/sanitized --output-on-failure
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n $(JOBS) --dist loadfile

gpu-check: .venv/installed c
	$(BIN)/pip install -q cupy-cuda$$($(BIN)/python -c "import torch; print(torch.version.cuda.partition('.')[0])")x
	PYTHON=$(BIN)/python scripts/gpu-check.sh

.venv/tools:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q cmake ninja scikit-build-core "apache-tvm-ffi>=0.1.11,<0.2"
	touch $@

# Rewritten only when the choice changes.
.venv/gpus: .venv/tools always
	@echo '$(GPUS)' | cmp -s - $@ || echo '$(GPUS)' >$@

.venv/installed: .venv/gpus $(SOURCES)
	@echo "Building Rapt for the CPU $(if $(filter none,$(GPUS)),alone,and for these GPUs: $(GPUS))."
	@echo "To choose, add GPUS=none, GPUS=present or GPUS='80;90a'. The first time also downloads torch."
	CMAKE_ARGS='$(CUDA_ARGS) $(CMAKE_ARGS)' $(BIN)/pip install $(PIP_FLAGS) --no-build-isolation -C build-dir=build/python ".[test,lint]"
	touch $@

# librapt, the C tests and the example, without Python.
c: .venv/tools
	$(BIN)/cmake -S . -B build/c -G Ninja -DRAPT_TESTS=ON $(CMAKE_ARGS)
	$(BIN)/cmake --build build/c

sanitized: .venv/tools
	$(BIN)/cmake -S . -B build/sanitized -G Ninja -DRAPT_TESTS=ON -DRAPT_SANITIZE=ON -DRAPT_CUDA=OFF \
		-DRAPT_PYTHON=ON -DPython_EXECUTABLE=$(CURDIR)/$(BIN)/python -DCMAKE_BUILD_TYPE=Debug -DCMAKE_C_FLAGS_DEBUG=-O1
	$(BIN)/cmake --build build/sanitized

install-check: .venv/tools
	scripts/install-check.sh

# The kernels of GPUs before Hopper compile and link, and use no later instruction. Machine code would take five times as long.
sm80-check: .venv/tools
	$(BIN)/cmake -S . -B build/sm80 -G Ninja -DRAPT_CUDA_ARCHITECTURES=80-virtual -DCMAKE_BUILD_TYPE=Debug \
		-DCMAKE_CUDA_FLAGS_DEBUG="--Ofast-compile=max --no-compress --keep -Werror=all-warnings"
	$(BIN)/cmake --build build/sm80 --target rapt
	ls build/sm80/*.ptx | xargs -n 1 -P $(JOBS) ptxas -arch=compute_80

# The oldest apache-tvm-ffi that Rapt accepts, which vLLM and SGLang pin.
ffi-check: .venv/installed
	$(BIN)/pip install -q --upgrade --no-deps --target build/ffi apache-tvm-ffi==0.1.11
	PYTHONPATH=build/ffi $(BIN)/pytest -q tests/test_frameworks.py tests/test_arguments.py

vllm-check:
	PYTHON=$(PYTHON) scripts/vllm-check.sh $(MODELS)

# Needs gcc-aarch64-linux-gnu and qemu-user, as Debian names them.
neon-check: .venv/tools
	$(BIN)/cmake -S . -B build/neon -G Ninja --toolchain cmake/aarch64.cmake -DRAPT_TESTS=ON -DRAPT_CUDA=OFF -DRAPT_STRICT=ON
	$(BIN)/cmake --build build/neon
	$(BIN)/ctest --test-dir build/neon --output-on-failure

# Needs clang and its sanitizer runtime.
fuzz: .venv/tools
	CC=clang $(BIN)/cmake -S . -B build/fuzz -G Ninja -DRAPT_TESTS=ON -DRAPT_SANITIZE=ON -DRAPT_FUZZ=ON -DRAPT_CUDA=OFF \
		-DCMAKE_BUILD_TYPE=RelWithDebInfo
	$(BIN)/cmake --build build/fuzz --target fuzz
	cd build/fuzz && mkdir -p corpus && tests/c/fuzz corpus -max_total_time=$(FUZZ_SECONDS) -max_len=1024 -len_control=0 -timeout=20

wheel: .venv/tools
	scripts/wheel.sh

lint: .venv/installed sanitized
	$(BIN)/clang-format --dry-run -Werror $(C_FILES)
	scripts/tidy.sh
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy

format: .venv/installed
	$(BIN)/clang-format -i $(C_FILES)
	$(BIN)/ruff format
