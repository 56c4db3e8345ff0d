PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
UV := uv>=0.14
NODE_MODULES := examples/javascript/node_modules
QUICK_TESTS := tests/protocol tests/native tests/atari/pixels tests/workers/test_env_group.py \
	tests/client/preprocessing tests/client/state tests/client/stepping tests/client/transport \
	tests/client/multi_agent $(filter-out %random_programs.py,$(wildcard tests/client/test_*.py)) \
	 tests/compatibility tests/trainer/ppo/*_maths.py
# The core tests need no extra, and no feature of Linux.
CORE_TESTS := tests/protocol tests/native tests/atari/pixels tests/workers/test_env_group.py \
	tests/client/preprocessing tests/client/state tests/client/stepping tests/client/planning \
	tests/client/test_same_bytes.py tests/client/recovery/test_recovery.py \
	tests/api/cli/test_usage.py tests/api/compat/test_ale_adapter.py \
	tests/compatibility/test_fingerprints.py
# These games are compiled before the tests. Otherwise each short test would start compiling its
# game in the background, and end before the result is cached.
TESTED_GAMES := pong breakout seaquest
# Each command that the tests run, and its Debian package. The tests with two hosts or a small
# /dev/shm make namespaces, the JavaScript client needs Node.js, and torch.compile needs g++.
SYSTEM_TOOLS := ip:iproute2 unshare:util-linux nsenter:util-linux mount:mount node:nodejs npm:npm \
	g++:g++ ps:procps
command_of = $(firstword $(subst :, ,$1))
MISSING_TOOLS = $(strip $(foreach tool,$(SYSTEM_TOOLS),\
	$(if $(shell command -v $(call command_of,$(tool)) 2>/dev/null),,$(tool))))
MISSING_COMMANDS = $(foreach tool,$(MISSING_TOOLS),$(call command_of,$(tool)))
MISSING_PACKAGES = $(sort $(foreach tool,$(MISSING_TOOLS),$(lastword $(subst :, ,$(tool)))))
# The tests start hundreds of interpreters. Without cached bytecode, each would compile its imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo check test quick lint docs wheel-check install-check compat bench sweep chaos kills soak \
	fuzz arm-check portable versions gpu-checks gpu-kit clean tools missing-packages

demo: $(VENV)/core.done  ## Play Pong through the pool.
	$(BIN)/envwire demo

# The other checks use one core each, so they run in the time that the tests leave idle.
check: tools  ## Run the tests, lint and wheel-check side by side.
	$(MAKE) --jobs 2 $(VENV)/dev.done $(NODE_MODULES)
	nice -n 5 $(MAKE) --keep-going --output-sync lint wheel-check & \
	$(MAKE) test; tested=$$?; wait $$! && exit $$tested

# conftest.py puts the longest files first, so xdist must not reorder them. Without the wait policy,
# torch's idle threads would spin on the core that the other test process needs.
test: tools $(VENV)/dev.done $(NODE_MODULES)  ## Run the tests.
	$(BIN)/envwire compile $(TESTED_GAMES)
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(PYTEST_FLAGS)

quick: $(VENV)/dev.done  ## Run a part of the tests, in under a minute.
	$(BIN)/pytest -n 2 --dist loadfile $(QUICK_TESTS) $(PYTEST_FLAGS)

lint: $(VENV)/dev.done  ## Check style, types and the import rules.
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --python-executable $(BIN)/python
	$(BIN)/lint-imports --no-cache --no-logo

# The variable hides the theme's general notice about MkDocs 2, which is not a warning of our build.
docs: $(VENV)/docs.done  ## Build the manual as a site, in build/site.
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

wheel-check: | $(BIN)/pip  ## Build the wheel, and use it in a fresh environment.
	$(BIN)/python scripts/check_install.py wheel

install-check: | $(BIN)/uv  ## Do the same with an sdist, a git URL and a zip of the repository.
	$(BIN)/python scripts/check_install.py sdist git zip unzipped

# Only the files that have the marker are given to pytest, because collecting all tests is slow.
compat: $(VENV)/dev.done  ## Check that the releases' files open, and the released examples run.
	$(BIN)/pytest -q -n 2 --dist loadfile -m released_files $(PYTEST_FLAGS) \
		$$(grep -rl --include='test_*.py' released_files tests)
	$(BIN)/python scripts/check_compat.py

bench: $(VENV)/dev.done  ## Measure envwire beside its peers.
	$(BIN)/envwire bench

sweep: $(VENV)/dev.done  ## Check the console, snapshots and pixels in all games.
	$(BIN)/python scripts/console_sweep.py
	$(BIN)/python scripts/multi_agent_sweep.py
	$(BIN)/python scripts/interface_sweep.py
	ENVWIRE_ALL_GAMES=1 $(BIN)/pytest -n 2 --timeout 3600 \
		tests/atari tests/client/state/test_snapshots.py tests/peers/test_atari_reference.py \
		tests/workers/backends/multi_agent/test_seats_atari.py tests/client/recovery/test_interrupts.py \
		tests/client/recovery/test_faults.py tests/client/recovery/test_balancing.py

arm-check: $(VENV)/core.done  ## Run the console's ARM64 code under qemu-user.
	$(BIN)/python scripts/check_arm.py

portable: $(VENV)/dev.done  ## Run the core tests on the POSIX back end, as macOS would.
	$(BIN)/envwire compile $(TESTED_GAMES)
	ENVWIRE_PORTABLE=1 $(BIN)/pytest -n 2 --dist loadfile $(CORE_TESTS) $(PYTEST_FLAGS)

versions: | $(BIN)/uv  ## Run the core tests on the lowest dependencies, and on the newest Python.
	$(BIN)/python scripts/check_versions.py $(CORE_TESTS)

chaos: $(VENV)/core.done  ## Kill and stop 1,000 workers during one run.
	$(BIN)/python scripts/chaos.py 1000

kills: $(VENV)/core.done  ## Kill trainers and servers, and look for what they leave behind.
	$(BIN)/python scripts/kills.py

soak: $(VENV)/core.done  ## Watch memory and descriptors over 1M steps and 500 connections.
	$(BIN)/python scripts/soak.py

fuzz: $(VENV)/dev.done  ## Fuzz the codec and the snapshot reader.
	$(BIN)/pip install --quiet atheris
	$(BIN)/python scripts/fuzz.py --seconds 120

gpu-checks: $(VENV)/dev.done  ## Run all checks of the CUDA path.
	$(BIN)/python scripts/gpu_checks.py

gpu-kit: | $(BIN)/pip  ## Pack those checks for a machine without a network.
	$(BIN)/python scripts/gpu_kit.py

tools:  ## Stop if a command that the tests need is missing.
	@$(if $(MISSING_TOOLS),$(error The tests need these commands on the PATH: $(MISSING_COMMANDS). \
		On Debian or Ubuntu, run `apt-get install $(MISSING_PACKAGES)`),:)

missing-packages:
	@echo $(MISSING_PACKAGES)

clean:
	rm -rf $(VENV) $(NODE_MODULES) gpu-kit build *.egg-info

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(BIN)/uv: | $(BIN)/pip
	$(BIN)/pip install --quiet '$(UV)'

$(VENV)/core.done: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/docs.done: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[docs]'
	touch $@ $(VENV)/core.done

# uv installs the 160 packages much faster than pip. pip installs torch first, because only pip
# follows a pip configuration that selects a CPU build, and uv keeps the torch that it finds.
# Neither compiles bytecode ahead: that takes minutes, and the tests import few of the modules.
# OCAtari pins numpy 1, although the parts that the tests use work with numpy 2.
$(VENV)/dev.done: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --no-deps --constraint constraints.txt torch '$(UV)'
	UV_HTTP_TIMEOUT=180 $(BIN)/uv pip install --quiet --system-certs --python $(VENV) \
		--constraint constraints.txt --editable '.[dev]'
	$(BIN)/uv pip install --quiet --system-certs --python $(VENV) --no-deps ocatari==2.2.1
	touch $@ $(VENV)/core.done $(VENV)/docs.done

$(NODE_MODULES): examples/javascript/package-lock.json
	cd $(@D) && npm ci --ignore-scripts --no-audit --no-fund
