# A thin front for CMake and scripts/.
#
#   make          build/hexpert, with CUDA if there is a GPU and nvcc; CUDA=1 or CUDA=0 decides it
#   make demo     download a small model, and print its answer to a question, and its speed
#   make test     run the C and Python tests
#   make lint     check format, static analysis and types
#   make release  build-release/hexpert, with code for every supported card
#   make setup    install what all of these need; each also installs its own part

BUILD ?= build
JOBS ?= $(shell nproc)
NVCC ?= $(shell command -v nvcc || ls /usr/local/cuda/bin/nvcc 2>/dev/null)
CUDA ?= $(if $(and $(NVCC),$(shell nvidia-smi -L 2>/dev/null | grep GPU)),1,0)
CMAKE_FLAGS ?=
PYTEST_FLAGS ?=
DEMO_MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct:q8_0

cuda_flags = $(if $(filter 1,$(CUDA)),-DHX_CUDA=ON $(NVCC:%=-DCMAKE_CUDA_COMPILER=%),-DHX_CUDA=OFF)
configure = cmake -B $(BUILD) --log-level=WARNING $(cuda_flags) $(CMAKE_FLAGS)
compile = cmake --build $(BUILD) -j $(JOBS)
export CMAKE_GENERATOR ?= Ninja

.PHONY: all release demo test test-programs lint setup clean
.NOTPARALLEL:

all:
	@scripts/packages.sh build
	$(configure)
	$(compile) --target hexpert

release:
	$(MAKE) BUILD=build-release CUDA=1 CMAKE_FLAGS='-DHX_CUDA_ARCHITECTURES="80;86;89;90;120"'

demo: all
	$(BUILD)/hexpert run $(DEMO_MODEL) -p "What is photosynthesis?" -n 128 --temp 0

test-programs:
	@scripts/packages.sh build test
	$(configure) -DHX_TESTS=ON
	$(compile)

test: test-programs
	@scripts/test.sh $(BUILD) $(PYTEST_FLAGS)

lint:
	@scripts/packages.sh build test lint
	$(configure) -DHX_TESTS=ON
	@scripts/lint.sh $(BUILD)

setup:
	@scripts/packages.sh build test lint
	@scripts/python-env.sh >/dev/null
	@scripts/llama-cpp.sh >/dev/null

clean:
	rm -rf $(BUILD)
