# Every target does its own set-up: tools in $(VENV), build products in build/.
#   make demo | bench [ARGS="..."]    make test | lint | wheel | release-check | clean
# CMAKE_ARGS reaches CMake, as in `make test CMAKE_ARGS=-DBITROOF_CUDA=OFF`.

PYTHON ?= python3
VENV ?= .venv
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
BUILD := build/dev
RELEASE := build/release
OLDEST_TORCH := torch==2.10.*
# With -O1 or inline checks, the unrolled kernels take five times as long to compile.
SANITIZE := -Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all \
  --param=asan-instrumentation-with-call-threshold=0
WHEEL := BITROOF_RELEASE_GPUS=ON BITROOF_CHECK_KERNELS=ON
MOST_WHEEL_BYTES := 40000000
GOOGLETEST_SOURCE ?= /usr/src/googletest

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
export CMAKE_ARGS
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
PIP := "$(BIN)/python" -m pip --disable-pip-version-check
CTEST := "$(BIN)/ctest" --output-on-failure --no-tests=error --parallel $(JOBS) --test-dir

NATIVE_SOURCES := $(sort $(shell find include src cmake -type f)) CMakeLists.txt
CXX_FILES := $(sort $(shell find $(wildcard include src tests examples) -type f \
  \( -name '*.h' -o -name '*.c' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh' \)))
GOOGLETEST := $(shell $(CXX) $(CXXFLAGS) -std=c++20 -E -x c++ -include gtest/gtest.h /dev/null \
  >/dev/null 2>&1 && echo ON || echo OFF)
NVCC := $(realpath $(shell command -v "$${CUDACXX:-nvcc}"))

.PHONY: demo bench test build clean have-googletest always \
  lint lint-python lint-format lint-cpp lint-cuda \
  check-sanitizers release-check wheel check-oldest-torch check-newest-torch check-sdist check-git \
  check-windows check-qemu check-fuzz check-libraries sdist
.DELETE_ON_ERROR:
# The steps share one environment and one build folder, and each is parallel inside.
.NOTPARALLEL:

demo: build $(VENV)/.has-demo
	"$(BIN)/bitroof" demo $(ARGS)

bench: build $(VENV)/.has-plot
	"$(BIN)/bitroof" bench $(ARGS)

test: build $(VENV)/.has-test
ifeq ($(GOOGLETEST),ON)
	"$(BIN)/cmake" --build $(BUILD)
	$(CTEST) $(BUILD)
else
	@echo "GoogleTest is not installed (Debian: libgtest-dev), so the C++ tests are SKIPPED."
	@test -z "$$CI" || { echo "CI is set, which makes that an error."; exit 1; }
endif
	"$(BIN)/python" -m pytest $(ARGS)

lint: lint-python lint-format lint-cpp lint-cuda

lint-python: build $(VENV)/.has-test $(VENV)/.has-lint
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/mypy"

lint-format: $(VENV)/.has-lint
	@echo clang-format; "$(BIN)/clang-format" --dry-run --Werror $(CXX_FILES)

# $(call tidy,FILES,OPTIONS) checks the files in parallel.
tidy = @echo clang-tidy $(1); printf '%s\n' $(1) | \
  xargs -P $(JOBS) -I {} "$(BIN)/clang-tidy" --quiet --warnings-as-errors='*' {} $(2)

# Without GoogleTest, the tests have no compile commands.
TIDY_SOURCES := $(filter $(if $(filter ON,$(GOOGLETEST)),%.cpp,src/%.cpp),$(CXX_FILES))

lint-cpp: build $(VENV)/.has-lint
	$(call tidy,$(filter-out src/cuda/%,$(TIDY_SOURCES)),-p $(BUILD))
	$(if $(filter %.c,$(CXX_FILES)),$(call tidy,$(filter %.c,$(CXX_FILES)),-- -std=c11 -Iinclude))

# clang cannot use nvcc's commands, so it gets its own, for the GPU that has every kernel. It also
# includes a header that CUDA 13 no longer has, for which an empty one stands in.
CUDA_ROOT := $(abspath $(dir $(NVCC))..)
CUDA_HOST := -std=c++20 -Iinclude -Isrc -isystem $(CUDA_ROOT)/include -DBITROOF_WITH_WGMMA
CUDA_DEVICE := $(CUDA_HOST) -x cuda --cuda-path=$(CUDA_ROOT) --cuda-device-only -nocudalib \
  --cuda-gpu-arch=sm_90a -Wno-unknown-cuda-version -idirafter build/stand-ins

lint-cuda: $(VENV)/.has-lint
ifeq ($(NVCC),)
	@echo "nvcc was not found, so clang-tidy SKIPS src/cuda."
else
	@mkdir -p build/stand-ins && touch build/stand-ins/texture_fetch_functions.h
	$(call tidy,$(filter src/cuda/%.cpp,$(CXX_FILES)),-- $(CUDA_HOST))
	$(call tidy,$(filter %.cu,$(CXX_FILES)),-- $(CUDA_DEVICE))
endif

clean:
	rm -rf build dist

have-googletest:
	@test $(GOOGLETEST) = ON

# Set-up

$(VENV)/.has-tools:
	test -x "$(BIN)/pip" || $(PYTHON) -m venv "$(VENV)"
	$(PIP) install "cmake>=3.25" ninja "scikit-build-core>=0.11" "torch>=2.10"
	@touch $@

# One of pyproject.toml's extras, for the copy that is installed: ".[extra]" would build another.
$(VENV)/.has-%: pyproject.toml | build
	$(PIP) install --quiet "bitroof[$*]"
	@touch $@

build: $(BUILD)/.installed

# Rewritten only when it changes, so that a new option, compiler or file list counts as a new source.
$(BUILD).options: always
	@mkdir -p $(@D)
	@echo '$(VENV) $(CMAKE_ARGS) $(CUDAARCHS) $(GOOGLETEST) $(NATIVE_SOURCES)' > $@.new
	@if cmp -s $@.new $@; then rm $@.new; else mv $@.new $@; fi

# The C++ tests are configured in the same folder, so that they share the compiled kernels, but only
# `make test` builds them. --verbose shows CMake's notice of which devices it builds for.
$(BUILD)/.installed: $(VENV)/.has-tools $(BUILD).options pyproject.toml $(NATIVE_SOURCES)
	$(PIP) install --verbose --no-build-isolation --no-deps --editable . \
	  --config-settings=build-dir=$(BUILD) \
	  --config-settings=build.targets=bitroof_torch \
	  --config-settings=cmake.define.BITROOF_TESTS=$(GOOGLETEST)
	@touch $@

# Checks of other builds

CPU_ONLY := -G Ninja -S . -DBITROOF_CUDA=OFF -DBITROOF_TESTS=ON

# The C library on its own, so this also installs it and builds a separate project against it.
check-sanitizers: $(VENV)/.has-tools
	@test $(GOOGLETEST) = ON || { echo "$@ needs GoogleTest."; exit 1; }
	"$(BIN)/cmake" $(CPU_ONLY) -B build/sanitizers -DCMAKE_BUILD_TYPE=Sanitize \
	  -DCMAKE_CXX_FLAGS="$(SANITIZE)" -DCMAKE_C_FLAGS="$(SANITIZE)"
	"$(BIN)/cmake" --build build/sanitizers
	$(CTEST) build/sanitizers

# Slow checks before a release. Each runs alone too, and only `wheel` compiles for GPUs.
release-check: wheel check-oldest-torch check-newest-torch check-sdist check-git check-windows \
  check-qemu check-fuzz check-libraries

# Fails on register spills or serialized wgmma in any release target.
wheel: $(VENV)/.has-tools
	rm -f dist/*.whl
	$(PIP) wheel --verbose --no-build-isolation --no-deps --wheel-dir dist . \
	  --config-settings=build-dir=$(RELEASE)/wheel $(addprefix --config-settings=cmake.define.,$(WHEEL))
	@ls -l dist/*.whl; test $$(cat dist/*.whl | wc -c) -lt $(MOST_WHEEL_BYTES) || \
	  { echo "The wheel must be under $(MOST_WHEEL_BYTES) bytes."; exit 1; }

TRY := PYTHON="$(BIN)/python" .ci/try-install

# The wheel is built against the newest torch, and must run under the oldest.
check-oldest-torch: wheel
	$(TRY) "$(OLDEST_TORCH)" "$(CURDIR)"/dist/*.whl

check-newest-torch: wheel
	DEMO=1 $(TRY) "$(CURDIR)"/dist/*.whl transformers

sdist: $(VENV)/.has-tools
	rm -f dist/*.tar.gz
	"$(BIN)/python" -c "from scikit_build_core.build import build_sdist; build_sdist('dist')"

# For the CPU only: the wheel has compiled the same GPU sources, and the sdist must hold them all.
check-sdist: sdist
	@mkdir -p $(RELEASE)
	tar tf dist/*.tar.gz | cut -d / -f 2- > $(RELEASE)/sdist-files
	! git ls-files CMakeLists.txt cmake include python src | grep -vxFf $(RELEASE)/sdist-files
	CMAKE_ARGS="$(CMAKE_ARGS) -DBITROOF_CUDA=OFF" $(TRY) "$(CURDIR)"/dist/*.tar.gz

# Of the last commit.
check-git: $(VENV)/.has-tools
	CMAKE_ARGS="$(CMAKE_ARGS) -DBITROOF_CUDA=OFF" $(TRY) "git+file://$(CURDIR)@$$(git rev-parse HEAD)"

# Debian: g++-mingw-w64-x86-64-posix, wine, wine64 and googletest. Wine's folder links to /, so it
# stays out of the checkout, which is searched for the sdist.
WINDOWS := $(abspath $(RELEASE))/windows
MINGW := --toolchain "$(CURDIR)/cmake/mingw.cmake" -DCMAKE_BUILD_TYPE=Release

check-windows: $(VENV)/.has-tools
	@command -v wine >/dev/null || { echo "$@ needs Wine."; exit 1; }
	"$(BIN)/cmake" $(MINGW) -G Ninja -S "$(GOOGLETEST_SOURCE)" -B "$(WINDOWS)/googletest" \
	  -DBUILD_GMOCK=OFF -DCMAKE_INSTALL_PREFIX="$(WINDOWS)/prefix"
	"$(BIN)/cmake" --build "$(WINDOWS)/googletest" --target install
	"$(BIN)/cmake" $(MINGW) $(CPU_ONLY) -B "$(WINDOWS)/bitroof" \
	  -DGTest_DIR="$(WINDOWS)/prefix/lib/cmake/GTest"
	"$(BIN)/cmake" --build "$(WINDOWS)/bitroof"
	export WINEPREFIX=$$(mktemp -d) WINEDEBUG=-all && trap 'rm -rf "$$WINEPREFIX"' EXIT && \
	  wine wineboot && $(CTEST) "$(WINDOWS)/bitroof"

# On an x86 machine. Debian: g++-aarch64-linux-gnu, qemu-user and googletest.
AARCH64 := $(abspath $(RELEASE))/aarch64
CROSS := --toolchain "$(CURDIR)/cmake/aarch64.cmake" -DCMAKE_BUILD_TYPE=Release
# $(call emulate,COMMAND,SET) runs the tests of the API and of one instruction set, whose int8 kernels
# must not be skipped. qemu flushes subnormal f16 inputs where processors do not.
emulate = $(1) --gtest_filter='Planner.*:Api.*:Scalar.*:*$(2)*-*Flushed*' > $(RELEASE)/$(2).log; \
  status=$$?; tail -n 20 $(RELEASE)/$(2).log; \
  test $$status = 0 && grep -q 'OK .*cpu_int8_many_rows_$(2)' $(RELEASE)/$(2).log

check-qemu: build
	"$(BIN)/cmake" $(CROSS) -G Ninja -S "$(GOOGLETEST_SOURCE)" -B "$(AARCH64)/googletest" \
	  -DBUILD_GMOCK=OFF -DCMAKE_INSTALL_PREFIX="$(AARCH64)/prefix"
	"$(BIN)/cmake" --build "$(AARCH64)/googletest" --target install
	"$(BIN)/cmake" $(CROSS) $(CPU_ONLY) -B "$(AARCH64)/bitroof" \
	  -DGTest_DIR="$(AARCH64)/prefix/lib/cmake/GTest"
	"$(BIN)/cmake" --build "$(AARCH64)/bitroof" --target core_tests
	$(call emulate,qemu-aarch64 -cpu neoverse-n1 "$(AARCH64)/bitroof/tests/core/core_tests",neon)
	"$(BIN)/cmake" --build $(BUILD) --target core_tests
	$(call emulate,qemu-x86_64 -cpu Haswell $(BUILD)/tests/core/core_tests,avx2)

# The fuzzers of `make test`, with twenty times the cases.
check-fuzz: check-sanitizers build $(VENV)/.has-test
	build/sanitizers/tests/core/core_tests --gtest_filter='Fuzz.*' --gtest_repeat=20 --gtest_brief=1
	"$(BIN)/python" -m pytest tests/test_fuzz.py --fuzz-rounds 20

# Other libraries write checkpoints and read ours. They go in a folder of their own, as some patch
# others on import; without --no-deps, pip would put a second torch there.
LIBRARIES := auto-round bitsandbytes comfy-kitchen compressed-tensors mmgp optimum-quanto orbitquant
check-libraries: build $(VENV)/.has-test
	$(PIP) install --quiet --upgrade --no-deps --target $(RELEASE)/libraries $(LIBRARIES)
	$(PIP) install --quiet datasets loguru py-cpuinfo pydantic
	PYTHONPATH="$(abspath $(RELEASE))/libraries" "$(BIN)/python" -m pytest -rs tests/check_libraries.py
