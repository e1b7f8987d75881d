# A few lines over the CMake presets. Each target first installs what it needs and the machine lacks.

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Why is the sky blue? Answer in two sentences.
export BITMILL_VENV ?= $(HOME)/.cache/bitmill/venv
export BITMILL_PEERS ?= $(HOME)/.cache/bitmill/peers
export LLAMA_CPP_SOURCE ?= $(BITMILL_PEERS)/llama.cpp-source
export PATH := $(PATH):$(BITMILL_PEERS)/bin
export PROMPT
# The tests' matrices are tiny, and idle threads of PyTorch and NumPy spin on the cores that other tests need.
export OMP_NUM_THREADS ?= 1
export OPENBLAS_NUM_THREADS ?= 1
# Without cached bytecode, every process that imports PyTorch and transformers compiles them again.
export PYTHONPYCACHEPREFIX ?= $(HOME)/.cache/bitmill/bytecode
unexport PYTHONDONTWRITEBYTECODE
WITH_PYTHON = -DBITMILL_PYTHON=ON -DPython_EXECUTABLE="$(BITMILL_VENV)/bin/python"

.PHONY: all run test packages sanitize races arm metal fuzz lint check release clean
.NOTPARALLEL:

all:
	@scripts/setup.sh build
	cmake --preset release -DBITMILL_TESTS=OFF -DBITMILL_PYTHON=OFF
	cmake --build --preset release

run: all
	build/bitmill run "$(MODEL)" -p "$$PROMPT" -n 200

test:
	@scripts/setup.sh build bindings test
	cmake --preset release $(WITH_PYTHON)
	cmake --build --preset release --target python_packages all -- -k 0
	@"$(BITMILL_VENV)/bin/python" scripts/run_tests.py build

# The tarball and the wheel, into dist/. Each is tried outside the checkout, and so is pip on the clone's git URL.
packages:
	@scripts/setup.sh build bindings test python packages
	cmake --preset release
	cmake --build --preset release --target bitmill_cli bitmill_shared
	"$(BITMILL_VENV)/bin/python" -m pytest -q tests/packages

# The C++ tests, but for the slowest, and those that feed the program bad input, under ASan and UBSan.
sanitize:
	@scripts/setup.sh build test clang
	cmake --preset sanitize
	cmake --build --preset sanitize --target python_packages all -- -k 0
	@ASAN_OPTIONS=exitcode=70:allocator_may_return_null=1 UBSAN_OPTIONS=exitcode=70:print_stacktrace=1 \
	  "$(BITMILL_VENV)/bin/python" scripts/run_tests.py build-sanitize -k "bad_ or hub or formats"

# The CPU back end and the server under ThreadSanitizer, which on some kernels needs addresses not to be randomised.
races: FIXED = $$(setarch -R true 2>/dev/null && echo setarch -R)
races:
	@scripts/setup.sh build test python clang
	cmake --preset races
	cmake --build --preset races --target cpu_test serve_only
	$(FIXED) build-races/tests/cpu/cpu_test --gtest_filter='ThreadPool.*:Threads.*:-*Ordinary*'
	BITMILL_BUILD_DIR=build-races/tests/server $(FIXED) "$(BITMILL_VENV)/bin/python" -m pytest -q \
	  tests/python/test_server_http.py tests/python/test_server_soak.py tests/server

# The CPU back end's NEON level, under emulation. A Cortex-A53 has no dot products, and must fall back.
arm:
	@scripts/setup.sh build cpu arm
	cmake --preset arm
	cmake --build --preset arm
	qemu-aarch64 -cpu neoverse-n1 build-arm/tests/cpu/cpu_test --gtest_filter='Levels.*:*/neon:-*Ordinary*'
	qemu-aarch64 -cpu cortex-a53 build-arm/tests/cpu/cpu_test --gtest_filter='Levels.*:*AnyBatch*'

# Every Metal kernel on the CPU under ASan and UBSan, and the sources against macOS's headers.
metal:
	@scripts/setup.sh build test python metal
	cmake --preset release
	cmake --build --preset release --target bitmill_cli metal_stand_in
	"$(BITMILL_VENV)/bin/python" -m pytest -q tests/metal

# The readers of files under libFuzzer: a short run, or with FUZZ="-s 600 jinja" ten minutes of one target.
fuzz:
	@scripts/setup.sh build test python clang
	cmake --preset fuzz
	cmake --build --preset fuzz
	@"$(BITMILL_VENV)/bin/python" fuzz/run.py build-fuzz $(FUZZ)

lint:
	@scripts/setup.sh build bindings test python lint
	cmake --preset release $(WITH_PYTHON)
	@"$(BITMILL_VENV)/bin/python" scripts/lint.py

# Every stage of CI, also those that have passed with the same inputs.
check:
	.ci/run --all

# The packages, in dist/, but only if every kernel has passed on a GPU as it is now, and then every stage.
release: all
	python3 scripts/kernel_status.py build/bitmill --require
	.ci/run --all

clean:
	rm -rf dist build build-wheel build-sanitize build-races build-arm build-fuzz
