# The commands of daily work; docs/development.md describes them. CMake does the building.

GOLDEN ?= test/golden
PYTEST_ARGS ?=
BENCH_ARGS ?=
FUZZ_SECONDS ?= 60
CMAKE_ARGS ?=

# A machine that cannot build runs the programs of a bundle, with its own Python.
CAN_BUILD := $(and $(wildcard CMakeLists.txt),$(wildcard /usr/lib/llvm-22/lib/cmake/mlir))
ifneq ($(and $(wildcard dist/bundle/bin),$(if $(CAN_BUILD),,yes)),)
  export TE_PREFIX := $(CURDIR)/dist/bundle
  PYTHON ?= python3
  PROGRAMS :=
  # PyTorch's wheels bring the CUDA libraries that the machine may lack.
  SITE := $(shell $(PYTHON) -c "import sysconfig; print(sysconfig.get_path('purelib'))")
  WHEELS := $(SITE)/nvidia/cu13/lib:$(SITE)/nvidia/cudnn/lib:$(SITE)/nvidia/nccl/lib
  export LD_LIBRARY_PATH := $(if $(LD_LIBRARY_PATH),$(LD_LIBRARY_PATH):)$(WHEELS)
else
  export TE_PREFIX := $(CURDIR)/build
  PYTHON := .venv/bin/python
  PROGRAMS := setup build
endif

# The tests are spread over the cores, so each keeps to one. The many processes that they start share
# the bytecode that the first one writes, since setup.sh leaves that out.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(PYTHON) -m pytest --numprocesses auto \
  --maxprocesses 16 --dist worksteal $(PYTEST_ARGS)

.NOTPARALLEL:
.PHONY: build setup setup-build demo check test conformance fuzz gpu-test bench bundle bundle-checkpoints \
  wheel wheel-test docs lint

build: build/build.ninja
	cmake --build build

build/build.ninja: | setup-build
	cmake -S . -B build -G Ninja -DCMAKE_C_COMPILER=clang-22 -DCMAKE_CXX_COMPILER=clang++-22 $(CMAKE_ARGS)

setup-build:
	@scripts/setup.sh build

setup:
	@scripts/setup.sh all

demo: setup-build build/build.ninja
	cmake --build build --target te-compile te-run
	@scripts/demo.sh

check: SELECTION := -m "not (slow or download or gpu)"
check test: setup build
	.venv/bin/lit --succinct --verbose test/lit
	ctest --test-dir build --parallel $(shell nproc) --output-on-failure --no-tests=error
	$(PYTEST) $(SELECTION)

conformance: $(PROGRAMS)
	$(PYTEST) test/python/compiler/test_conformance.py --golden="$(GOLDEN)"

fuzz: setup-build build/build.ninja
	cmake --build build --target fuzzers
	@scripts/fuzz.sh $(FUZZ_SECONDS)

# Both halves run, whichever fails.
gpu-test: $(PROGRAMS)
	$(TE_PREFIX)/bin/te-runtime-test --gtest_brief=1; status=$$?; \
	$(PYTEST) -m gpu --require-gpu && exit $$status

bench: $(PROGRAMS)
	$(PYTHON) -m bench $(BENCH_ARGS)
	$(if $(BENCH_ARGS),,$(PYTHON) -m bench.jax_layers)

bundle: build
	@scripts/bundle.sh

bundle-checkpoints: setup
	PYTHONPATH=test/python/support .venv/bin/python -m harness.checkpoints

wheel: setup-build
	@scripts/wheel.sh build

wheel-test: wheel
	@scripts/wheel.sh test

docs: setup-build
	.venv/bin/python scripts/reference_docs.py

lint: setup build
	@scripts/lint.sh
