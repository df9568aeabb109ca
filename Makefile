# SPDX-License-Identifier: GPL-2.0

SHELL := /bin/bash
FLAVOUR := $(if $(filter-out 0,$(DEBUG)),debug,base)

.PHONY: shell kernel-dir

shell: export RGNI_CMD := $(value CMD)
shell:
	@scripts/enter bash $${RGNI_CMD:+-c "$$RGNI_CMD"}

kernel-dir:
	@. scripts/cache.sh && echo "$$LINUX_SOURCE" && kernel_build $(FLAVOUR)
