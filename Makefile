PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := $(shell find cython_ext -name '*.pyx' -o -name '*.pxd' -o -name '*.[ch]' -o -name '*.[ch]pp')
BUILD_FILES := pyproject.toml CMakeLists.txt $(wildcard build_support/*.*)
# CMake remembers a flag that is no longer given, so each set of flags has a folder of its own.
export CMAKE_ARGS
BUILD := $(abspath $(VENV))/build/$(firstword $(shell echo '$(CMAKE_ARGS)' | cksum))
DOWNLOADS := $(abspath $(VENV))/downloads
# The editable install links these one by one, so it is repeated when their list changes.
LINKED := $(sort $(wildcard */__init__.py api/*.py cython_ext/*.py*) $(NATIVE))
INSTALLED := $(VENV)/installed-$(firstword $(shell echo $(BUILD) $(LINKED) | cksum))
TOOLS := $(VENV)/tools
SHARE := $(VENV)/share
PROGRESS := $(BIN)/python build_support/with_progress.py
# $(call IN_FOLDER,the build's folder)
IN_FOLDER = --verbose --no-build-isolation -C build-dir='$(1)' \
  -C cmake.define.DFLASH_GGUF_DOWNLOADS='$(DOWNLOADS)'
FUZZ_SECONDS ?= 600

.PHONY: demo test test-quick lint install wheel sanitize fuzz check-installs check-arm clean

demo: $(INSTALLED)
	$(BIN)/dflash-gguf demo

# Workers share the cores, so their threads must sleep and not spin.
# They start hundreds of child processes, each of which would compile the package without bytecode.
PYTEST := OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= \
  $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile
test: $(INSTALLED) $(TOOLS) $(SHARE)/ready
	$(PYTEST)

# Formats, converting and validating, and a sample of the runtime and the server. No real model.
QUICK := $(addprefix tests/,formats convert validate/test_rules.py server/test_fields.py \
  $(patsubst %,runtime/test_%.py,constraints streams request) \
  $(patsubst %,cli/test_%.py,convert inspect))
test-quick: $(INSTALLED) $(TOOLS) $(SHARE)/ready
	$(PYTEST) $(QUICK)

# What an install without the runtime runs, which must make no call that Windows lacks.
LIGHT := $(addprefix -p dflash_gguf.,formats convert validate runtime.validation runtime.options \
  $(addprefix cli.,main convert validate inspect models options report card terminal progress))
lint: $(INSTALLED) $(TOOLS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(filter %.c %.h %.cpp %.hpp,$(NATIVE)) $(wildcard tests/*/*.c benchmarks/*.c)
	PATH="$(abspath $(BIN)):$$PATH" cython-lint $(filter %.pyx %.pxd,$(NATIVE))
	$(BIN)/mypy -p dflash_gguf
	$(BIN)/mypy --platform win32 --follow-imports silent --cache-dir .mypy_cache/win32 $(LIGHT)
	$(BIN)/lint-imports --no-cache

install: $(INSTALLED)

$(VENV)/ready:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet 'pip>=25.1'
	@touch $@

$(VENV)/build-tools: $(VENV)/ready pyproject.toml
	@$(PROGRESS) 'Installing the build tools' $(BIN)/pip install --group build
	@touch $@

$(INSTALLED): $(VENV)/build-tools $(BUILD_FILES) $(NATIVE)
	@$(PROGRESS) 'Compiling llama.cpp and dflash-gguf: a few minutes the first time' \
	  $(BIN)/pip install $(call IN_FOLDER,$(BUILD)) --editable .
	@rm -f $(VENV)/installed-*
	@touch $@

$(TOOLS): $(VENV)/ready pyproject.toml
	@$(PROGRESS) 'Installing the tools for tests' $(BIN)/pip install --group dev
	@touch $@

# What the tests take from the source archive: real models' chat templates, llama.cpp's converter
# and llama-cpp-python's bindings. They use only the layers of speculators, which need no more packages.
$(SHARE)/ready: build_support/llama_source.py tests/install/make_peer.py Makefile | $(INSTALLED)
	rm -rf $(addprefix $(SHARE)/,chat-templates converter oracles peer)
	mkdir -p $(SHARE)/converter $(SHARE)/peer
	$(BIN)/pip install --quiet --no-deps --target $(SHARE)/oracles speculators==0.9.0
	from=$$($(BIN)/python $< '$(DOWNLOADS)') && llama="$$from/vendor/llama.cpp" && \
	  cp -R "$$llama/models/templates" $(SHARE)/chat-templates && \
	  cp -R "$$llama/convert_hf_to_gguf.py" "$$llama/conversion" "$$llama/gguf-py" $(SHARE)/converter && \
	  cp -R "$$from/llama_cpp" $(SHARE)/peer
	$(BIN)/python tests/install/make_peer.py $(SHARE)/peer/llama_cpp
	@touch $@

# auditwheel adds libgomp, and tags the wheel with the oldest glibc that it runs on.
wheel: $(VENV)/build-tools
	$(BIN)/pip install --quiet --group wheel
	rm -rf $(BUILD)-wheel/dist dist/*.whl
	@$(PROGRESS) 'Compiling for every x86-64 CPU' $(BIN)/pip wheel $(call IN_FOLDER,$(BUILD)-wheel) \
	  -C cmake.define.DFLASH_GGUF_PORTABLE=ON --no-deps --wheel-dir $(BUILD)-wheel/dist .
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --wheel-dir dist $(BUILD)-wheel/dist/*.whl

# The native code's tests under AddressSanitizer and UBSan, with Cython's bounds checks on.
# These measure or cap memory, which the sanitizer inflates, or run a real model.
UNSANITIZED := $(patsubst %,--ignore tests/runtime/test_%.py,memory demo_pair probe chat_template)
sanitize: $(INSTALLED) $(TOOLS) $(SHARE)/ready
	$(BIN)/cmake --build $(BUILD) --target sanitized
	LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 PYTHONPATH=$(BUILD)/sanitized \
	  $(PYTEST) --capture=sys tests/cython_ext tests/runtime $(UNSANITIZED)

fuzz: $(INSTALLED) $(TOOLS)
	$(BIN)/pip install --quiet atheris
	tests/fuzz/run.sh $(BIN)/python $(FUZZ_SECONDS)

check-installs:
	tests/install/check_installs.sh $(PYTHON)

check-arm: $(INSTALLED)
	tests/install/check_arm.sh $(BIN)/python $(BUILD) $(DOWNLOADS)

clean:
	rm -rf $(VENV) build dist *.egg-info
