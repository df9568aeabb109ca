// SPDX-License-Identifier: GPL-2.0
/* Inline functions and macros, as functions that Rust can call. */

#include <linux/debugfs.h>
#include <linux/highmem.h>
#include <linux/hrtimer.h>
#include <linux/jump_label.h>
#include <linux/kthread.h>
#include <linux/module.h>
#include <linux/mutex.h>
#include <linux/random.h>
#include <linux/ratelimit.h>
#include <linux/sched.h>
#include <linux/sched/mm.h>
#include <linux/spinlock.h>
#include <linux/topology.h>
#include <linux/wait.h>
#include <linux/workqueue.h>

unsigned int rgni_memalloc_noio_save(void)
{
	return memalloc_noio_save();
}

void rgni_memalloc_noio_restore(unsigned int flags)
{
	memalloc_noio_restore(flags);
}

unsigned long rgni_spin_lock_irqsave(spinlock_t *lock)
{
	unsigned long flags;

	spin_lock_irqsave(lock, flags);
	return flags;
}

void rgni_spin_unlock_irqrestore(spinlock_t *lock, unsigned long flags)
{
	spin_unlock_irqrestore(lock, flags);
}

void rgni_init_waitqueue_head(struct wait_queue_head *queue)
{
	init_waitqueue_head(queue);
}

void rgni_wake_up_if_active(struct wait_queue_head *queue)
{
	if (waitqueue_active(queue))
		wake_up(queue);
}

enum rgni_sleep {
	RGNI_SLEEP_INTERRUPTIBLE = TASK_INTERRUPTIBLE,
	RGNI_SLEEP_UNINTERRUPTIBLE = TASK_UNINTERRUPTIBLE,
	RGNI_SLEEP_IDLE = TASK_IDLE,
};

void rgni_prepare_to_wait(struct wait_queue_head *queue, struct wait_queue_entry *entry,
			  enum rgni_sleep sleep)
{
	init_wait(entry);
	prepare_to_wait(queue, entry, sleep);
}

struct workqueue_struct *rgni_alloc_workqueue(const char *name, bool reclaim, int max_active)
{
	unsigned int flags = reclaim ? WQ_MEM_RECLAIM | WQ_HIGHPRI : 0;

	return alloc_workqueue("%s", WQ_UNBOUND | flags, max_active, name);
}

unsigned int rgni_nr_node_ids(void)
{
	return nr_node_ids;
}

const struct cpumask *rgni_cpumask_of_node(int node)
{
	return cpumask_of_node(node);
}

unsigned int rgni_cpumask_first(const struct cpumask *mask)
{
	return cpumask_first(mask);
}

long rgni_work_on_cpu(int cpu, long (*function)(void *), void *argument)
{
	return work_on_cpu(cpu, function, argument);
}

void rgni_cond_resched(void)
{
	cond_resched();
}

void rgni_memcpy_from_page(void *to, struct page *page, size_t offset, size_t len)
{
	memcpy_from_page(to, page, offset, len);
}

/* Rust cannot initialise the lock in a static, so the first caller does. */
bool rgni_ratelimit(struct ratelimit_state *state, int burst)
{
	/* Pairs with the release below. */
	if (!smp_load_acquire(&state->burst)) {
		if (cmpxchg(&state->interval, 0, DEFAULT_RATELIMIT_INTERVAL))
			return true;
		raw_spin_lock_init(&state->lock);
		/* No line counts the suppressed ones, since it could only name this function. */
		ratelimit_set_flags(state, RATELIMIT_MSG_ON_RELEASE);
		smp_store_release(&state->burst, burst);
	}
	return __ratelimit(state);
}

void rgni_static_key_update(struct static_key_false *key, bool (*condition)(void))
{
	static DEFINE_MUTEX(updating);

	mutex_lock(&updating);
	if (condition())
		static_branch_enable(key);
	else
		static_branch_disable(key);
	mutex_unlock(&updating);
}

struct dentry *rgni_debugfs_create_dir(const char *name, struct dentry *parent)
{
	return debugfs_create_dir(name, parent);
}

void rgni_debugfs_create_file(const char *name, umode_t mode, struct dentry *parent, void *data,
			      const struct file_operations *fops)
{
	debugfs_create_file(name, mode, parent, data, fops);
}

void rgni_debugfs_remove(struct dentry *dentry)
{
	debugfs_remove(dentry);
}

bool rgni_within_module(unsigned long address, const struct module *module)
{
	return within_module(address, module);
}

/* Rust's name for it differs between kernels. */
enum hrtimer_restart rgni_hrtimer_norestart(void)
{
	return HRTIMER_NORESTART;
}
