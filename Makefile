# A thin front for CMake and scripts/.
#
#   make          build/hexpert and the libraries, with CUDA if there is a GPU and nvcc;
#                 CUDA=1 or CUDA=0 decides it, and HIP=1 builds for AMD cards instead
#   make install  install them in /usr/local, or in PREFIX
#   make package  a .deb and a tarball of them, in build/
#   make demo     download a small model, and print its answer to a question, and its speed
#   make test     run the C tests, and the Python tests that need no large download
#   make test-all also those against PyTorch and llama.cpp; `make test-heavy` runs only those
#   make lint     check format, static analysis and types
#   make release  build-release/hexpert, with code for every supported card
#   make setup    install what all of these need; each also installs its own part

BUILD ?= build
PREFIX ?= /usr/local
JOBS ?= $(shell nproc)
CUDA ?= AUTO
HIP ?= 0
CMAKE_FLAGS ?=
PYTEST_FLAGS ?=
DEMO_MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct:q8_0

configure = cmake -B $(BUILD) --log-level=WARNING -DHX_CUDA=$(CUDA) -DHX_HIP=$(HIP) $(CMAKE_FLAGS)
compile = cmake --build $(BUILD) -j $(JOBS)
build_packages = build $(if $(filter 1,$(HIP)),hip)
export CMAKE_GENERATOR ?= Ninja

.PHONY: all install package release demo record-interface lint setup clean
.PHONY: test test-all test-heavy test-programs
.NOTPARALLEL:

all:
	@scripts/packages.sh $(build_packages)
	$(configure)
	$(compile) --target hexpert hexpert_engine_shared

install: all
	cmake --install $(BUILD) --prefix $(PREFIX)

package: all
	@scripts/packages.sh package
	cd $(BUILD) && cpack

release:
	$(MAKE) BUILD=build-release CUDA=1 CMAKE_FLAGS='-DHX_CUDA_ARCHITECTURES="75;80;86;89;90;100;120"'

demo: all
	$(BUILD)/hexpert run $(DEMO_MODEL) -p "What is photosynthesis?" -n 128 --temp 0

test-programs:
	@scripts/packages.sh $(build_packages) test
	$(configure) -DHX_TESTS=ON
	$(compile)

test: test-programs
	@scripts/test.sh light $(BUILD) $(PYTEST_FLAGS)

test-all test-heavy: test-%: test-programs
	@scripts/packages.sh browser
	@scripts/test.sh $* $(BUILD) $(PYTEST_FLAGS)

record-interface: all
	@scripts/packages.sh test
	python3 scripts/interface.py record $(BUILD)/src

lint:
	@scripts/packages.sh build test lint
	$(configure) -DHX_TESTS=ON
	@scripts/lint.sh $(BUILD)

setup:
	@scripts/packages.sh build test browser lint
	@scripts/python-env.sh light >/dev/null
	@scripts/python-env.sh >/dev/null
	@scripts/llama-cpp.sh >/dev/null

clean:
	rm -rf $(BUILD)
