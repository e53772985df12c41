# The checks. Each installs what it lacks.

.PHONY: lint test test-full test-programs test-cargo test-host test-lab

# ci/setup links Debian's Rust here when the one on PATH is too old.
export PATH := $(CURDIR)/build/toolchain:$(PATH)

PYTEST := /usr/bin/python3 -m pytest
LAB_KERNELS := 6.1

# Narrows a pytest marker expression.
SELECTION := and not full

lint:
	ci/lint

test-full: SELECTION :=
test-full: LAB_KERNELS := 6.1 6.12

# Separate runs of make, because what can be built depends on what is installed. The host's tests mostly wait, so the
# other suites run beside them.
test test-full:
	ci/setup $@
	$(MAKE) --no-print-directory --jobs=$(shell nproc) test-programs
	$(MAKE) --no-print-directory --jobs=2 --output-sync --keep-going --assume-old=test-programs \
		test-host test-cargo test-lab SELECTION='$(SELECTION)' LAB_KERNELS='$(LAB_KERNELS)'

test-programs: all test-guests

test-cargo:
	$(CARGO) test --workspace

test-host: test-programs
	$(PYTEST) -m 'not lab $(SELECTION)'

test-lab: $(LAB_KERNELS:%=test-lab-%)

test-lab-%: test-programs
	ci/lab --kernel=$* -- $(PYTEST) -m 'lab $(SELECTION)'
