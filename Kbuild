# SPDX-License-Identifier: GPL-2.0
# make -C KERNEL M=CHECKOUT MO=OUTPUT LLVM=1 [OPTION...] modules
#
#   LUSTRE=TREE		a built Lustre tree; without one, kgnilnd.ko is left out
#   RGNI_KUNIT=y	adds the KUnit suites, which run as each module loads
#   RGNI_MODULES=NAMES	builds only these modules
#   RGNI_CRATES=NAMES	also compiles these crates, without linking them
#   RGNI_RUSTDOC=NAMES	also writes these crates' documentation, to rustdoc/

include $(src)/scripts/Makefile.crates

ccflags-y += -I$(src)/include
# Only Rust calls the C helpers, and bindgen reads their definitions.
ccflags-y += -Wno-missing-prototypes -Wno-missing-declarations

# What kernels after 7.0 have changed; rust/sys/provider/kernels.h bridges it.
kernel-has = $(shell grep -qF '$2' $(srctree)/include/$1 && echo -DRGNI_HAS_$3)
provider-cflags := $(call kernel-has,rdma/ib_umem.h,ib_umem_get_va,UMEM_GET_VA) \
	$(call kernel-has,rdma/ib_verbs.h,resize_user_cq,RESIZE_USER_CQ)

ifeq ($(RGNI_KUNIT),y)
rustflags-y += --cfg rgni_kunit
kunit-only = $1
endif

ifneq ($(LUSTRE),)
lustre-only = $1
include $(src)/rust/sys/lnet/releases.mk
RUSTFLAGS_crates/rgni_lnet.o := $(lustre-rustflags)
endif

# The engines.
$(call crate,rgni_engine,rust/engine)
$(call crate,rgni_atomic,rust/atomic)
$(call crate,rgni_control,rust/control)
$(call crate,rgni_hal,rust/hal,rgni_atomic rgni_engine)
$(call crate,rgni_mad,rust/mad,rgni_engine rgni_hal)
$(call crate,rgni_wire,rust/wire,rgni_engine)
$(call crate,rgni_fabric,rust/fabric,rgni_atomic rgni_engine rgni_hal)
$(call crate,rgni_transport,rust/transport,rgni_atomic rgni_engine rgni_hal rgni_wire rgni_fabric)
$(call crate,rgni_roce,rust/roce,rgni_engine)
$(call crate,rgni_conformance,rust/conformance,rgni_atomic rgni_engine rgni_hal rgni_fabric)

# Safe interfaces to C.
$(call crate,rgni_base,rust/sys/base,rgni_control,bindings.h helpers.c)
$(call crate,rgni_base_tests,rust/sys/base/tests,rgni_base)
$(call crate,rgni_client,rust/sys/api-client,rgni_atomic,bindings.h)
$(call crate,rgni_command,rust/sys/command)
$(call crate,rgni_lnet,rust/sys/lnet,rgni_client $(call kunit-only,rgni_engine), \
	bindings.h helpers.c,$(lustre-cflags))
$(call crate,rgni_provider,rust/sys/provider,rgni_base rgni_engine rgni_roce, \
	bindings.h events.c helpers.c,$(provider-cflags))
$(call crate,rgni_server,rust/sys/api-server,rgni_atomic rgni_base rgni_engine rgni_hal \
	rgni_mad rgni_transport,bindings.h exports.c)
$(call crate,rgni_trace,rust/sys/trace,rgni_base,bindings.h events.c)
$(call crate,rgni_verbs,rust/sys/verbs,rgni_atomic rgni_base rgni_engine rgni_hal rgni_mad \
	$(call kunit-only,rgni_conformance),bindings.h helpers.c)

# The modules.
$(call crate,kgnilnd,rust/kgnilnd,rgni_base rgni_client rgni_control rgni_lnet)
$(call crate,rgni,rust/rgni,rgni_base rgni_command rgni_control rgni_engine rgni_hal rgni_mad \
	rgni_server rgni_trace rgni_transport rgni_verbs rgni_wire $(call kunit-only,rgni_base_tests))
$(call crate,rgni_perf,rust/perf,rgni_base rgni_client rgni_command rgni_control rgni_engine)
$(call crate,rdma_rroce,rust/rroce,rgni_base rgni_engine rgni_provider rgni_roce)
$(call crate,rgni_example_rust,examples/rust,rgni_base rgni_client)

rroce := $(and $(CONFIG_NET_UDP_TUNNEL),$(CONFIG_INFINIBAND_USER_MEM),$(CONFIG_INFINIBAND_VIRT_DMA),rdma_rroce)
RGNI_MODULES ?= rgni rgni_perf $(rroce) $(call lustre-only,kgnilnd)

$(foreach name,$(RGNI_MODULES),$(call module,$(name)))
always-y += $(call crate-parts,$(RGNI_CRATES)) $(RGNI_RUSTDOC:%=crates/%.rustdoc)
