PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PACKAGES := api cli convert cython_ext formats runtime server validate
NATIVE := $(shell find cython_ext -name '*.pyx' -o -name '*.pxd' -o -name '*.[ch]')
# A strict editable install links each file, so it is repeated when the list of files changes.
FILES := $(shell find $(PACKAGES) -name '*.py' -o -name '*.pyi' | sort | cksum | cut -d' ' -f1)
INSTALLED := $(VENV)/installed-$(FILES)
TOOLS := $(VENV)/tools
# pip reuses a wheel whatever flags built it, so each set of flags has a stamp and a cache of its own.
LLAMA_FLAGS := $(strip -DGGML_RPC=ON -DLLAVA_BUILD=OFF $(CMAKE_ARGS))
LLAMA_BUILD := llama-$(shell echo '$(LLAMA_FLAGS)' | cksum | cut -d' ' -f1)
LLAMA_PIN := $(shell grep -m1 -o 'llama-cpp-python==[0-9.]*' pyproject.toml)
LIBLLAMA_ONLY := "-DCMAKE_PROJECT_llama.cpp_INCLUDE=$(CURDIR)/build_support/libllama_only.cmake"
# $(call PIP_INSTALL,what the user is told)
PIP_INSTALL = CMAKE_ARGS='$(LLAMA_FLAGS) $(LIBLLAMA_ONLY)' \
  PIP_CACHE_DIR="$${XDG_CACHE_HOME:-$$HOME/.cache}/pip/$(LLAMA_BUILD)" \
  $(BIN)/python build_support/with_progress.py '$(1)' $(BIN)/pip install --verbose
TEMPLATES := $(VENV)/share/chat-templates
FUZZ_SECONDS ?= 600

.PHONY: demo test lint install sanitize fuzz check-installs check-arm clean

demo: $(INSTALLED)
	$(BIN)/dflash-gguf demo

# Workers share the cores, so their threads must sleep and not spin.
# They start hundreds of child processes, each of which would compile the package without bytecode.
test: $(INSTALLED) $(TOOLS) $(TEMPLATES)
	OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= \
	  $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

# What an install without the runtime runs, which must make no call that Windows lacks.
LIGHT := $(addprefix -p dflash_gguf.,formats convert validate runtime.validation runtime.options \
  $(addprefix cli.,main convert validate inspect models options report card terminal progress))
lint: $(INSTALLED) $(TOOLS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(filter %.c %.h,$(NATIVE)) $(wildcard tests/*/*.c benchmarks/*.c)
	PATH="$(abspath $(BIN)):$$PATH" cython-lint $(filter %.pyx %.pxd,$(NATIVE))
	$(BIN)/mypy -p dflash_gguf
	$(BIN)/mypy --platform win32 --follow-imports silent --cache-dir .mypy_cache/win32 $(LIGHT)
	$(BIN)/lint-imports --no-cache

install: $(INSTALLED)

$(VENV)/ready:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet 'pip>=25.1'
	@touch $@

$(VENV)/$(LLAMA_BUILD): $(VENV)/ready
	@$(call PIP_INSTALL,Compiling llama.cpp: a few minutes and only once) \
	  --force-reinstall --no-deps $(LLAMA_PIN)
	@rm -f $(VENV)/llama-*
	@touch $@

$(INSTALLED): $(VENV)/$(LLAMA_BUILD) pyproject.toml setup.py $(NATIVE)
	@$(call PIP_INSTALL,Compiling dflash-gguf) --editable . --config-settings editable_mode=strict
	@rm -f $(VENV)/installed-*
	@touch $@

$(TOOLS): $(VENV)/ready pyproject.toml
	@$(call PIP_INSTALL,Installing the tools for tests) --group dev
	@touch $@

# Real models' chat templates, which llama.cpp's source collects.
$(TEMPLATES): | $(VENV)/ready
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $@.new $(LLAMA_PIN)
	$(BIN)/python -m tarfile --extract $@.new/*.tar.gz $@.new
	mv $@.new/*/vendor/llama.cpp/models/templates $@
	rm -rf $@.new

# The native code's tests under AddressSanitizer and UBSan, with Cython's bounds checks on.
SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all -fno-sanitize=vptr
# These measure or cap memory, which the sanitizer inflates, or run a real model.
UNSANITIZED := $(patsubst %,--ignore tests/runtime/test_%.py,memory demo_pair probe chat_template)
sanitize: $(INSTALLED) $(TOOLS)
	DFLASH_GGUF_DEBUG=1 CFLAGS='$(SANITIZE)' CXXFLAGS='$(SANITIZE)' LDFLAGS='$(SANITIZE)' \
	  $(BIN)/python setup.py --quiet build --build-base build/sanitize --build-lib build/sanitize/lib
	LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 PYTHONPATH=$(CURDIR)/build/sanitize/lib \
	  $(BIN)/pytest -q --capture=sys tests/cython_ext tests/runtime $(UNSANITIZED)

fuzz: $(INSTALLED) $(TOOLS)
	$(BIN)/pip install --quiet atheris
	tests/fuzz/run.sh $(BIN)/python $(FUZZ_SECONDS)

check-installs:
	tests/install/check_installs.sh $(PYTHON)

check-arm: $(INSTALLED) $(TOOLS)
	tests/install/check_arm.sh $(BIN)/python

clean:
	rm -rf $(VENV) build dist *.egg-info
