# SPDX-License-Identifier: GPL-2.0
# scripts/kbuild KERNEL CHECKOUT OUTPUT [OPTION...] modules
#
#   LUSTRE=TREE		a built Lustre tree; without one, kgnilnd.ko is left out
#   RGNI_KUNIT=y	adds the KUnit suites, which run as each module loads, and the stand-ins for adapters
#   RGNI_MODULES=NAMES	builds only these modules
#   RGNI_CRATES=NAMES	also compiles these crates, without linking them
#   RGNI_RUSTDOC=NAMES	also writes these crates' documentation, to rustdoc/

include $(src)/scripts/Makefile.crates

ccflags-y += -I$(src)/include
# Only Rust calls the C helpers, and bindgen reads their definitions.
ccflags-y += -Wno-missing-prototypes -Wno-missing-declarations

# What kernels after 7.0 have changed; rust/rroce/sys/kernels.h bridges it.
kernel-has = $(shell grep -qF '$2' $(srctree)/include/$1 && echo -DRGNI_HAS_$3)
provider-cflags := $(call kernel-has,rdma/ib_umem.h,ib_umem_get_va,UMEM_GET_VA) \
	$(call kernel-has,rdma/ib_verbs.h,resize_user_cq,RESIZE_USER_CQ)

ifeq ($(RGNI_KUNIT),y)
rustflags-y += --cfg rgni_kunit
kunit-only = $1
endif

ifneq ($(LUSTRE),)
lustre-only = $1
include $(src)/rust/kgnilnd/sys/releases.mk
RUSTFLAGS_crates/rgni_lnet.o := $(lustre-rustflags)
endif

# A `kernel` crate from before pin_init was split off lacks much that we use.
ifeq ($(wildcard $(objtree)/rust/libpin_init.rmeta),)
include $(src)/rust/common/sys/compat/probes.mk
$(call crate,rgni_compat,rust/common/sys/compat,,bindings.h helpers.c)
kernel-crate := rgni_compat
endif

# What the products share.
$(call crate,rgni_util,rust/common/util)
$(call crate,rgni_control,rust/common/control)
$(call crate,rgni_base,rust/common/sys/base,,bindings.h helpers.c)
$(call crate,rgni_base_tests,rust/common/sys/base/tests,rgni_base)
$(call crate,rgni_command,rust/common/sys/command)

# rgni.ko
$(call crate,rgni_atomic,rust/rgni/atomic)
$(call crate,rgni_hal,rust/rgni/hal,rgni_atomic rgni_util)
$(call crate,rgni_mad,rust/rgni/mad,rgni_hal rgni_util)
$(call crate,rgni_wire,rust/rgni/wire,rgni_util)
$(call crate,rgni_transport,rust/rgni/transport,rgni_atomic rgni_hal rgni_util rgni_wire)
$(call crate,rgni_conformance,rust/testing/conformance,rgni_atomic rgni_hal rgni_transport rgni_util)
$(call crate,rgni_server,rust/rgni/sys/server,rgni_base,bindings.h exports.c)
$(call crate,rgni_trace,rust/rgni/sys/trace,rgni_base,bindings.h events.c)
$(call crate,rgni_ib,rust/rgni/sys/ib,rgni_base,bindings.h helpers.c)
$(call crate,rgni_verbs,rust/rgni/verbs,rgni_atomic rgni_base rgni_hal rgni_ib rgni_mad rgni_util \
	$(call kunit-only,rgni_conformance))
$(call crate,rgni,rust/rgni/module,rgni_atomic rgni_base rgni_command rgni_control rgni_hal rgni_mad \
	rgni_server rgni_trace rgni_transport rgni_util rgni_verbs rgni_wire $(call kunit-only,rgni_base_tests))

# The clients of rgni.ko
$(call crate,rgni_client_sys,rust/rgni/sys/client,rgni_base,bindings.h)
$(call crate,rgni_client,rust/rgni/client,rgni_atomic rgni_client_sys)
$(call crate,rgni_perf,rust/rgni/perf,rgni_base rgni_client rgni_command rgni_control rgni_util)
$(call crate,rgni_example_rust,examples/rust,rgni_base rgni_client)

# kgnilnd.ko
$(call crate,rgni_lnet,rust/kgnilnd/sys,rgni_base,bindings.h helpers.c,$(lustre-cflags))
$(call crate,kgnilnd,rust/kgnilnd/module,rgni_base rgni_client rgni_control rgni_lnet)

# rdma_rroce.ko
$(call crate,rgni_roce,rust/rroce/protocol,rgni_util)
$(call crate,rgni_provider,rust/rroce/sys,rgni_base,\
	bindings.h events.c helpers.c net.c skb.c $(call kunit-only,stand_in.c), \
	$(provider-cflags) $(call kunit-only,-DRGNI_KUNIT))
$(call crate,rdma_rroce,rust/rroce/module,rgni_base rgni_provider rgni_roce rgni_util)

rroce := $(and $(CONFIG_NET_UDP_TUNNEL),$(CONFIG_INFINIBAND_USER_MEM),$(CONFIG_INFINIBAND_VIRT_DMA),rdma_rroce)
RGNI_MODULES ?= rgni rgni_perf $(rroce) $(call lustre-only,kgnilnd)

$(foreach name,$(RGNI_MODULES),$(call module,$(name)))
always-y += $(call crate-parts,$(RGNI_CRATES)) $(RGNI_RUSTDOC:%=crates/%.rustdoc)
