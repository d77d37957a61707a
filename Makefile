# Each target installs what it is missing. `make help` lists them.

BAZEL ?= bazel
PYTHON ?= /usr/bin/python3
PREFIX ?= /usr/local
VENV := .venv/bin
BUILT := out/bazel-bin
SOURCE_FOLDERS := base benchmarks client examples files kernels resources server storage tensor tests wire
CPP_FILES = $(shell find $(SOURCE_FOLDERS) -name '*.cc' -o -name '*.h')
PYTEST := $(VENV)/pytest -q
# Most tests wait rather than compute, so there are two workers for each core.
TEST_WORKERS ?= $(shell echo $$((2 * $$(nproc))))
# Runs a Python module without the network, on all of which TensorFlow would listen.
LOOPBACK_ONLY := unshare --map-root-user --net $(VENV)/python -m tools.loopback_only
# The flags for a configuration that Clang builds. It must be told where its precompiled headers are,
# and every file must have their level of optimization.
WITH_CLANG = --config=$(1) '--per_file_copt=(^|/bin/)(base|client|files|kernels|resources|server|storage|tensor|wire)/@$(2),-include-pch,'"$$( \
	$(BAZEL) info --config=$(1) bazel-bin | grep -o 'bazel-out/.*')"/bazel/precompiled.h.pch

# Without cached bytecode, each import of TensorFlow takes over twice as long.
unexport PYTHONDONTWRITEBYTECODE

.DEFAULT_GOAL := build
.NOTPARALLEL:
.PHONY: help serve cluster build install wheel deb package test slow-test check-all check-includes tcp-test crash-test cluster-test interop-test deploy-test image-test wheel-test \
	huge-table-test language-test soak fuzz sanitize bench lint format generate clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z_.-]+:.*## / { printf "%-22s %s\n", $$1, $$2 }' Makefile

serve: build ## Run the daemon on 127.0.0.1:7470; flags go in ARGS
	exec out/bin/tensoryard-server $(ARGS)

cluster: build ## Run etcd and four daemons, from 127.0.0.1:7470 on; flags go in ARGS
	tools/install-packages cluster
	exec $(PYTHON) -m tools.cluster $(ARGS)

build: ## Leave optimized binaries in out/bin
	tools/install-packages build
	$(BAZEL) build //:binaries //:arrow
	mkdir -p out/lib/tensoryard && tar --extract --no-same-owner --file=$(BUILT)/arrow.tar --directory=out/lib/tensoryard
	install -D -t out/bin $(BUILT)/server/tensoryard-server $(BUILT)/client/cli/tensoryard

install: build ## Install the programs and the C++ client under PREFIX
	$(BAZEL) build //client/cpp:tensoryard
	PREFIX="$(PREFIX)" DESTDIR="$(DESTDIR)" deploy/install

wheel: build ## Leave the programs in out/ as a wheel and a tarball, which run on any Linux
	tools/install-packages wheel
	deploy/bundle/build

deb: build ## Leave a Debian package in out/
	tools/install-packages package
	deploy/debian/build

package: wheel deb ## Both of those

test: build .venv/test.stamp out/tools/linearizable ## Run the unit tests and the whole-daemon tests
	$(BAZEL) test //...
	$(PYTEST) --numprocesses=$(TEST_WORKERS) --dist=worksteal -m "not slow"

slow-test: build .venv/test.stamp out/tools/linearizable ## Run the whole-daemon tests that take about ten seconds or more
	$(BAZEL) build //tests:all
	$(PYTEST) --numprocesses=$(TEST_WORKERS) --dist=worksteal -m slow

check-all: lint test slow-test tcp-test sanitize interop-test check-includes crash-test cluster-test huge-table-test soak fuzz language-test deploy-test image-test wheel-test ## Run every check and test; it takes hours, and needs root

tcp-test: build .venv/test.stamp ## Run the clients' tests again, without shared memory
	$(BAZEL) test //tests:cpp_client_test --test_env=TENSORYARD_SHARED_MEMORY=off
	$(PYTEST) --numprocesses=$(TEST_WORKERS) --dist=worksteal --tcp $(addprefix tests/,clients conformance datasets limits resources transactions)

check-includes: ## Compile each file alone, so that none leans on a neighbour's includes
	tools/install-packages build
	$(BAZEL) build --define=joined=no --copt=-O0 --copt=-U_FORTIFY_SOURCE --symlink_prefix=/ //...

crash-test: build .venv/test.stamp ## Kill the daemon and cut its power 500 times; flags go in ARGS
	$(BAZEL) build //tests:disk_shim.so
	$(VENV)/python -m tests.crash $(ARGS)

cluster-test: build .venv/test.stamp out/tools/linearizable ## Put a cluster through 104 faults; flags go in ARGS
	$(BAZEL) build //tests:disk_shim.so
	$(LOOPBACK_ONLY) tests.cluster.faults $(ARGS)

interop-test: build .venv/interop.stamp out/tools/grpcurl ## Test with TensorFlow, PyTorch, Chromium, grpcurl and a real model
	$(BAZEL) build //benchmarks/...
	$(PYTEST) tests/interop
	$(PYTEST) tests/pytorch
	$(LOOPBACK_ONLY) pytest -q tests/parameter_server
	$(LOOPBACK_ONLY) pytest -q --numprocesses=$(TEST_WORKERS) --dist=worksteal --timeout-method=thread tests/tf_workers

deploy-test: deb .venv/interop.stamp out/conda ## Test the package, the installs, the Compose file and the Helm chart
	tools/install-packages deploy
	$(PYTEST) tests/deploy/test_install.py tests/deploy/test_compose.py tests/deploy/test_chart.py

image-test: .venv/test.stamp ## As root: build the image on a bare Debian, and run it
	tools/install-packages image
	$(PYTEST) tests/deploy/test_image.py

wheel-test: wheel .venv/test.stamp ## As root: run the wheel and the tarball on a bare Debian 11 and 13
	tools/install-packages image
	$(PYTEST) tests/deploy/test_wheel.py

language-test: build .venv/test.stamp ## Run the Go and Java examples
	tools/install-packages languages
	$(PYTEST) tests/deploy/test_languages.py

soak: build .venv/test.stamp ## Load the daemon for 20 minutes while clients are killed; flags go in ARGS
	$(VENV)/python -m tests.long_runs.soak $(ARGS)

fuzz: build .venv/test.stamp ## Run each fuzzer for 10 minutes; flags go in ARGS
	tools/install-packages sanitize
	$(BAZEL) build $(call WITH_CLANG,fuzz,-O1) --symlink_prefix=out/fuzz- //tests/fuzz:fuzzers
	$(VENV)/python -m tests.fuzz $(ARGS)

sanitize: ## Run the unit tests below the doors under ASan with UBSan, and the threaded ones under TSan
	tools/install-packages build sanitize
	$(BAZEL) test $(call WITH_CLANG,asan,-O0) --symlink_prefix=/ //base/... //kernels/... //resources/... //storage/... //tensor/... //wire/...
	$(BAZEL) test $(call WITH_CLANG,tsan,-O0) --symlink_prefix=/ //base/... //resources/... //storage/... \
		--test_env=TSAN_OPTIONS="suppressions='$(CURDIR)/bazel/tsan.supp'"

bench: build .venv/interop.stamp out/valkey out/reverb ## Race the peers, and write the figures into the docs; flags go in ARGS
	$(BAZEL) build //benchmarks/...
	$(LOOPBACK_ONLY) benchmarks.run $(ARGS)

huge-table-test: build .venv/test.stamp ## Fill, train, kill and read back 100 million rows under 2 GiB; it needs 20 GB of disk
	$(VENV)/python -m benchmarks.huge_table $(ARGS)

lint: .venv/test.stamp ## Check formatting, lint and types
	tools/install-packages build lint
	@clang-format --dry-run --Werror $(CPP_FILES)
	$(VENV)/ruff format --check .
	$(VENV)/ruff check .
	$(VENV)/mypy
	$(BAZEL) build --config=tidy --symlink_prefix=/ //...

format: .venv/test.stamp ## Format the C++ and Python code
	tools/install-packages lint
	@clang-format -i $(CPP_FILES)
	$(VENV)/ruff check --fix-only --quiet .
	$(VENV)/ruff format .

generate: build .venv/interop.stamp ## Rewrite the Python messages, the op reference and the public names
	tools/generate-python-protos client/python
	$(VENV)/python -m tools.op_reference docs/ops.md
	$(VENV)/python -m tools.public_api

compile_commands.json: build ## Tell clangd how each file compiles
	$(PYTHON) -m tools.compile_commands $(BAZEL) $@

clean: ## Remove what was built; the disk cache in ~/.cache/tensoryard stays
	$(BAZEL) clean
	rm -rf out .venv

.venv/test.stamp: pyproject.toml $(addprefix tools/packages/,requirements-test.txt test.txt cluster.txt)
	tools/install-packages test cluster
	$(PYTHON) -m venv .venv
	$(VENV)/pip install --quiet --editable . --requirement tools/packages/requirements-test.txt
	touch $@

.venv/interop.stamp: .venv/test.stamp $(wildcard tools/packages/*interop*.txt)
	tools/install-packages interop
	$(VENV)/pip install --quiet --no-compile --requirement tools/packages/requirements-interop.txt
	$(VENV)/pip install --quiet --no-compile --no-deps --requirement tools/packages/requirements-interop-alone.txt
	touch $@

out/tools/linearizable: $(wildcard tests/cluster/checker/*) | .venv/test.stamp
	cd tests/cluster/checker && /usr/bin/go build -buildvcs=false -o $(CURDIR)/$@

# Debian 12 lacks it. This is the last release that its Go can build.
out/tools/grpcurl: | .venv/interop.stamp
	GOBIN=$(CURDIR)/out/tools /usr/bin/go install github.com/fullstorydev/grpcurl/cmd/grpcurl@v1.8.9

out/conda: tools/packages/conda-deploy.txt
	@command -v micromamba >/dev/null || { echo "This needs micromamba, for conda-forge's builds of Helm and Kubernetes." >&2; exit 1; }
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --channel conda-forge --file $<
	touch $@

# Debian 12 lacks it. Without micromamba, the benchmarks take one from PATH, or do without.
out/valkey:
	if command -v micromamba; then micromamba create --yes --quiet --prefix $(CURDIR)/$@ --channel conda-forge valkey-server; fi

out/reverb: tools/packages/requirements-reverb.txt
	$(PYTHON) -m venv --clear $@
	$@/bin/pip install --quiet --no-compile --requirement $<
	touch $@
