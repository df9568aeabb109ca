# SPDX-License-Identifier: GPL-2.0

SHELL := /bin/bash
FLAVOUR := $(if $(filter-out 0,$(DEBUG)),debug,$(if $(filter-out 0,$(STOCK)),stock,base))
$(if $(and $(filter-out 0,$(DEBUG)),$(filter-out 0,$(STOCK))),$(error DEBUG and STOCK each name a kernel: give one of them))
PREFIX ?= /usr/local

define HELP
In guests, with their own toolchain (as root; the first run sets everything up):
  make demo                       move verified traffic between two guests
  make test                       linters, host tests, KUnit and guest tests
  make guest-test [ARGS=...]      selected tests; ARGS are pytest's
  make lint                       the linters alone
  make bench [ARGS=...]           rroce and kgnilnd beside their peers; try ARGS=--help
  make soak                       the guest tests on the debug kernel, and the long tests;
       [RESUME=1] [PART=...] [ARGS=...]   carries on; selects parts; selects tests
  make fuzz [ARGS=...]            fuzz the parsers and state machines; try ARGS=--help
  make guest-modules [DEBUG=1]    build the modules for the guests' kernel
  make rustdoc                    write the pages of the Rust interface for other modules
  make kernel-dir [DEBUG=1]       print that kernel's source and build folders
       STOCK=1 in place of DEBUG=1 means Debian's own kernel, also for demo and guest-test
  make shell [CMD=...]            enter the toolchain's root
For your own kernel:
  make [KDIR=...] [LUSTRE=...]    build the modules; KSOURCE=... names the source of a kernel without Rust
  make install [DESTDIR=...]      install them, with the commands and their manual pages
  make install-tools [PREFIX=...] install only the commands and the manual
  make deb [KERNEL=RELEASE]       Debian packages: DKMS, the tools, and modules for that kernel
  make dist                       a tarball of the source
  make clean
endef

.PHONY: modules install install-tools deb dist clean help demo test guest-test lint bench soak fuzz guest-modules rustdoc kernel-dir shell

# The ordinary out-of-tree build. `make install` remembers what `make` was given.

NATIVE := $(CURDIR)/build/native
remembered = $(if $(filter install,$(MAKECMDGOALS)),$(file <$(NATIVE)/$(1)))
KDIR ?= $(or $(call remembered,kdir),/lib/modules/$(shell uname -r)/build)
from-cache = $(shell . scripts/cache.sh && $(1))
# For a kernel without Rust, a copy of its headers that has the crates.
CRATES_DIR = $(call from-cache,{ has_rust $(KDIR) && echo $(KDIR) || echo $$RUNTIME; })
RELEASE = $(call from-cache,kernel_release $(KDIR))
KBUILD = scripts/kbuild $(CRATES_DIR) $(CURDIR) $(NATIVE)

modules:
	@scripts/check-kernel $(KDIR)
	@test $(CRATES_DIR) = $(KDIR) || packaging/build-runtime $(KDIR) $(CRATES_DIR)
	@test -e $(CRATES_DIR)/rust/libkernel.rmeta || { echo "rgni: $(KDIR) lacks the kernel's Rust crates:" \
		"set KDIR to its whole build folder, on Ubuntu install linux-lib-rust-$(RELEASE), or on Debian use make deb or packaging/build-modules" >&2; exit 1; }
	@mkdir -p $(NATIVE)
	+lustre=$$(scripts/find-lustre $(KDIR) '$(or $(LUSTRE),$(call remembered,lustre))') && \
		$(KBUILD) LUSTRE="$$lustre" modules && echo "$$lustre" >$(NATIVE)/lustre
	@echo $(abspath $(KDIR)) >$(NATIVE)/kdir

# Does not build, since root seldom has the user's rustc on its PATH.
install: install-tools | $(if $(filter-out $(call remembered,kdir),$(abspath $(KDIR))),modules)
	+$(KBUILD) LUSTRE='$(file <$(NATIVE)/lustre)' $(if $(DESTDIR),INSTALL_MOD_PATH=$(abspath $(DESTDIR))) modules_install
	install -D -m 644 -t $(DESTDIR)$(PREFIX)/share/rgni/$(RELEASE) $(NATIVE)/Module.symvers
	$(if $(DESTDIR),,depmod $(RELEASE))

install-tools:
	install -D -t $(DESTDIR)$(PREFIX)/sbin tools/rgni-perf
	install -D -t $(DESTDIR)$(PREFIX)/share/rgni tools/rgni
	install -D -m 644 -t $(DESTDIR)$(PREFIX)/share/rgni/rgni_tool $(wildcard tools/rgni_tool/*.py)
	ln -sfr $(DESTDIR)$(PREFIX)/share/rgni/rgni $(DESTDIR)$(PREFIX)/sbin/rgni
	install -D -m 644 -t $(DESTDIR)$(PREFIX)/share/man/man8 $(wildcard tools/*.8)
	install -D -m 644 -t $(DESTDIR)$(PREFIX)/share/rgni tools/rgni.lua packaging/{modprobe,lnet,rroce-as-rxe}.conf
	install -D -m 644 -t $(DESTDIR)$(PREFIX)/share/doc/rgni README.md CHANGELOG.md
	install -D -m 644 -t $(DESTDIR)$(PREFIX)/share/doc/rgni/Documentation $(wildcard Documentation/*)
	install -D -m 644 -t $(DESTDIR)$(PREFIX)/include/rgni $(wildcard include/*.h)
	install -D -m 644 -t $(DESTDIR)$(PREFIX)/lib/systemd/system packaging/rroce@.service
	sed 's|@SBIN@|$(PREFIX)/sbin|' packaging/rgni.rules | install -D -m 644 /dev/stdin $(DESTDIR)$(PREFIX)/lib/udev/rules.d/90-rgni.rules

deb:
	@packaging/build-debs $(KERNEL)

DIST ?= build
dist:
	@mkdir -p $(DIST)
	@. scripts/cache.sh && tar --sort=name --owner=0 --group=0 --transform "s,^\./,rgni-$$VERSION/," \
		-czf $(DIST)/rgni-$$VERSION.tar.gz --exclude=__pycache__ $(addprefix ./,$(filter-out build target,$(wildcard *)) .ci) && \
		echo "rgni: made $(DIST)/rgni-$$VERSION.tar.gz"

clean:
	rm -rf build

help:
	@: $(info $(HELP))

# Everything else happens in the toolchain's root.

IN_ROOT := scripts/enter env -u MAKEFLAGS -u MAKELEVEL -u MFLAGS PYTHONDONTWRITEBYTECODE=1

demo:
	@kernel=$$(scripts/prepare-demo $(if $(STOCK),$(FLAVOUR))) && $(IN_ROOT) scripts/demo $$kernel

test:
	@scripts/setup linters base stock
	@$(IN_ROOT) scripts/run-tests

guest-test:
	@scripts/setup $(FLAVOUR)
	@$(IN_ROOT) $(if $(filter stock,$(FLAVOUR)),RGNI_STOCK=1) pytest $(if $(filter debug,$(FLAVOUR)),--debug-kernel) $(ARGS)

lint:
	@scripts/lint

bench:
	@scripts/setup base
	@$(IN_ROOT) scripts/bench $(ARGS)

RESUMES = $(filter-out 0 n no N NO No,$(RESUME))
SOAK = $(IN_ROOT) scripts/run-tests --soak --part='$(PART)' $(if $(RESUMES),--resume)
soak:
	@needs=$$($(SOAK) --needs -- $(ARGS)) && scripts/setup $$needs
	@$(SOAK) -- $(ARGS)

fuzz:
	@scripts/setup fuzzer
	@$(IN_ROOT) scripts/fuzz $(ARGS)

guest-modules:
	@scripts/build $(FLAVOUR)

rustdoc:
	@scripts/build base rustdoc
	@echo "rgni: open build/base-rustdoc/rustdoc/rgni_client/index.html"

kernel-dir:
	@scripts/setup $(FLAVOUR)
	@. scripts/cache.sh && build=$$(kernel_build $(FLAVOUR)) && kernel_srctree "$$build" && realpath "$$build"

# CMD reaches bash as it was typed, without make's expansion.
unexport CMD
shell: export RGNI_CMD := $(value CMD)
shell:
	@$(IN_ROOT) bash $${RGNI_CMD:+-c "$$RGNI_CMD"}
