# SPDX-License-Identifier: GPL-2.0
# Finds out what an older kernel lacks, for compat.h and helpers.c.

kernel-lacks = $(shell grep -qsF '$2' $(srctree)/include/$1 || echo -DRGNI_LACKS_$3)

compat-cflags := $(call kernel-lacks,linux/hrtimer.h,hrtimer_setup,HRTIMER_SETUP) \
	$(call kernel-lacks,linux/kthread.h,kthread_affine_preferred,AFFINE_PREFERRED) \
	$(call kernel-lacks,linux/tracepoint.h,rust_do_trace_,RUST_DO_TRACE) \
	$(call kernel-lacks,rdma/ib_verbs.h,ib_get_curr_port_state,CURR_PORT_STATE) \
	$(call kernel-lacks,rdma/ib_verbs.h,ib_alloc_device_with_net,DEVICE_WITH_NET) \
	$(call kernel-lacks,rdma/ib_verbs.h,ib_dispatch_port_state_event,PORT_EVENTS) \
	$(call kernel-lacks,rdma/ib_verbs.h,ib_port_speed_info,SPEED_INFO) \
	$(call kernel-lacks,rdma/rdma_cm.h,rdma_restrict_node_type,RESTRICT_NODE_TYPE)

ccflags-y += $(compat-cflags) -include $(src)/rust/common/sys/compat/compat.h

# This one changes the arguments of a function that the kernel calls, so the provider has to know.
rustflags-y += $(if $(call kernel-lacks,rdma/ib_verbs.h,ib_dmah,DMAH),--cfg rgni_lacks_dmah)
