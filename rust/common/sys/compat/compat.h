/* SPDX-License-Identifier: GPL-2.0 */
/*
 * What older kernels lack in C. On those it is included before every C file, and helpers.c
 * defines what it declares. probes.mk finds out what is lacking.
 */

#include <linux/hrtimer.h>
#include <linux/mm.h>
#include <linux/tracepoint.h>

/* It only reads. */
#define vma_pages(vma) vma_pages((struct vm_area_struct *)(vma))

/* Lustre has a macro of its own. */
#if defined(RGNI_LACKS_HRTIMER_SETUP) && !defined(hrtimer_setup)
void hrtimer_setup(struct hrtimer *timer, enum hrtimer_restart (*function)(struct hrtimer *),
		   clockid_t clock, enum hrtimer_mode mode);
#endif

#ifdef RGNI_LACKS_AFFINE_PREFERRED
int kthread_affine_preferred(struct task_struct *task, const struct cpumask *mask);
#endif

#ifdef RGNI_LACKS_CURR_PORT_STATE
#define ib_get_curr_port_state(port) \
	(netif_running(port) && netif_carrier_ok(port) ? IB_PORT_ACTIVE : IB_PORT_DOWN)
#endif

/* A device always starts in the first namespace. The kernel's header passes only the size. */
#ifdef RGNI_LACKS_DEVICE_WITH_NET
#define _ib_alloc_device(size, ...) _ib_alloc_device(size)
#endif

#ifdef RGNI_LACKS_SPEED_INFO
struct ib_port_attr;

struct ib_port_speed_info {
	int rate; /* in 100 Mbit/s */
};

int ib_port_attr_to_speed_info(struct ib_port_attr *port, struct ib_port_speed_info *speed);
#endif

#ifdef RGNI_LACKS_RESTRICT_NODE_TYPE
struct rdma_cm_id;

int rdma_restrict_node_type(struct rdma_cm_id *id, u8 node_type);
#endif

/* Each tracepoint gets a function that Rust can call. */
#if defined(RGNI_LACKS_RUST_DO_TRACE) && defined(CONFIG_TRACEPOINTS)
#undef DECLARE_TRACE
#define DECLARE_TRACE(name, proto, args)                                                      \
	void rust_do_trace_##name(proto);                                                     \
	__DECLARE_TRACE(name, PARAMS(proto), PARAMS(args), cpu_online(raw_smp_processor_id()), \
			PARAMS(void *__data, proto))

#undef DEFINE_TRACE
#define DEFINE_TRACE(name, proto, args)  \
	void rust_do_trace_##name(proto) \
	{                                \
		trace_##name(args);      \
	}                                \
	DEFINE_TRACE_FN(name, NULL, NULL, PARAMS(proto), PARAMS(args))
#endif
