// SPDX-License-Identifier: GPL-2.0
/* Inline functions and macros, as functions that Rust can call, and what compat.h declares. */

#include <linux/completion.h>
#include <linux/cpumask.h>
#include <linux/delay.h>
#include <linux/sched/mm.h>
#include <linux/slab.h>
#include <rdma/ib_verbs.h>

void rgni_compat_warn(void)
{
	WARN_ON(1);
}

void rgni_compat_might_sleep(void)
{
	might_sleep();
}

void rgni_compat_fsleep(unsigned long micros)
{
	fsleep(micros);
}

void *rgni_compat_kmalloc_node(size_t size, gfp_t flags, int node)
{
	return kmalloc_node(size, flags, node);
}

unsigned int rgni_compat_nr_cpu_ids(void)
{
	return nr_cpu_ids;
}

unsigned int rgni_compat_processor_id(void)
{
	return raw_smp_processor_id();
}

bool rgni_compat_cpumask_empty(const struct cpumask *mask)
{
	return cpumask_empty(mask);
}

bool rgni_compat_cpumask_test(int cpu, const struct cpumask *mask)
{
	return cpumask_test_cpu(cpu, mask);
}

void rgni_compat_cpumask_set(int cpu, struct cpumask *mask)
{
	__cpumask_set_cpu(cpu, mask);
}

void rgni_compat_cpumask_copy(struct cpumask *to, const struct cpumask *from)
{
	cpumask_copy(to, from);
}

void rgni_compat_mmgrab(struct mm_struct *mm)
{
	mmgrab(mm);
}

void rgni_compat_mmdrop(struct mm_struct *mm)
{
	mmdrop(mm);
}

void rgni_compat_rcu_read_lock(void)
{
	rcu_read_lock();
}

void rgni_compat_rcu_read_unlock(void)
{
	rcu_read_unlock();
}

void rgni_compat_init_completion(struct completion *completion)
{
	init_completion(completion);
}

#ifdef RGNI_LACKS_HRTIMER_SETUP
void hrtimer_setup(struct hrtimer *timer, enum hrtimer_restart (*function)(struct hrtimer *),
		   clockid_t clock, enum hrtimer_mode mode)
{
	hrtimer_init(timer, clock, mode);
	timer->function = function;
}
#endif

#ifdef RGNI_LACKS_AFFINE_PREFERRED
/* It is only a preference, so CPUs that are all offline are no error. */
int kthread_affine_preferred(struct task_struct *task, const struct cpumask *mask)
{
	set_cpus_allowed_ptr(task, mask);
	return 0;
}
#endif

#ifdef RGNI_LACKS_SPEED_INFO
static int lane_rate(u16 speed)
{
	switch (speed) {
	case IB_SPEED_DDR:
		return 50;
	case IB_SPEED_QDR:
	case IB_SPEED_FDR10:
		return 100;
	case IB_SPEED_FDR:
		return 140;
	case IB_SPEED_EDR:
		return 250;
	case IB_SPEED_HDR:
		return 500;
	case IB_SPEED_NDR:
		return 1000;
	case IB_SPEED_XDR:
		return 2000;
	default:
		return 25;
	}
}

int ib_port_attr_to_speed_info(struct ib_port_attr *port, struct ib_port_speed_info *speed)
{
	int lanes = ib_width_enum_to_int(port->active_width);

	if (lanes < 0)
		return -EINVAL;
	speed->rate = lanes * lane_rate(port->active_speed);
	return 0;
}
#endif

#ifdef RGNI_LACKS_RESTRICT_NODE_TYPE
/* The kernel binds to the first device that has the address. The caller checks its type. */
int rdma_restrict_node_type(struct rdma_cm_id *id, u8 node_type)
{
	return 0;
}
#endif
