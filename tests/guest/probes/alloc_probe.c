// SPDX-License-Identifier: GPL-2.0
/*
 * Fails each allocation site of rgni's modules in turn, while the parameter "armed" is set.
 *
 * An allocation's path is the chain of calls, within those modules, that led to it. The first
 * allocation on each path fails. Paths are offsets, so they outlast a reload of the modules,
 * which must be loaded after this one. debugfs/alloc_probe lists them, innermost call first.
 */

#include <linux/debugfs.h>
#include <linux/jhash.h>
#include <linux/kprobes.h>
#include <linux/module.h>
#include <linux/seq_file.h>
#include <asm/unwind.h>

#define DEPTH		10
#define SLOTS		8192
#define TEXT_SHIFT	24

static const char * const modules[] = { "rgni", "rgni_perf", "kgnilnd", "rdma_rroce" };

/* Two for each module: its text, and then that of its start-up. */
static struct text {
	unsigned long start, size;
} texts[2 * ARRAY_SIZE(modules)];

static struct call_path {
	u32 calls[DEPTH];
	pid_t task;
	bool has_failed;
	/* After a try that cannot wait, kvmalloc() and its like try another way. */
	bool may_fall_back;
} paths[SLOTS];

static DEFINE_RAW_SPINLOCK(lock);
static struct dentry *listing;

static bool armed;
module_param(armed, bool, 0644);

static unsigned int used_slots, failures;
module_param(failures, uint, 0444);

static int on_module(struct notifier_block *block, unsigned long state, void *data)
{
	const struct module *module = data;
	int index = match_string(modules, ARRAY_SIZE(modules), module->name);
	const struct module_memory *core = &module->mem[MOD_TEXT];
	const struct module_memory *init = &module->mem[MOD_INIT_TEXT];

	if (index < 0)
		return NOTIFY_DONE;
	texts[2 * index] = (struct text){ (unsigned long)core->base,
					  state == MODULE_STATE_GOING ? 0 : core->size };
	texts[2 * index + 1] = (struct text){ (unsigned long)init->base,
					      state == MODULE_STATE_COMING ? init->size : 0 };
	return NOTIFY_OK;
}

/* Zero for an address that is not ours. */
static u32 name_call(unsigned long address)
{
	for (u32 index = 0; index < ARRAY_SIZE(texts); index++)
		if (address - texts[index].start < texts[index].size)
			return (index + 1) << TEXT_SHIFT | (address - texts[index].start);
	return 0;
}

static bool find_calls(const struct pt_regs *at_entry, u32 *calls)
{
	struct pt_regs caller = *at_entry;
	struct unwind_state state;
	enum stack_type stack;
	int depth = 0;

	/* The probe has left the instruction pointer where the unwinder would misjudge the frame. */
	caller.ip = *(unsigned long *)caller.sp;
	caller.sp += sizeof(long);
	unwind_start(&state, current, &caller, NULL);
	/* Another stack belongs to whatever was interrupted. */
	for (stack = state.stack_info.type;
	     !unwind_done(&state) && state.stack_info.type == stack && depth < DEPTH;
	     unwind_next_frame(&state)) {
		calls[depth] = name_call(unwind_get_return_address(&state));
		depth += !!calls[depth];
	}
	return depth;
}

static bool should_fail_here(const struct pt_regs *regs, gfp_t flags)
{
	/* What kmemleak and KASAN allocate for themselves has these. */
	const gfp_t nested = gfp_nested_mask(0);
	u32 calls[DEPTH] = {}, slot;
	struct call_path *path;

	if (!armed || flags & __GFP_NOFAIL || (flags & nested) == nested || !find_calls(regs, calls))
		return false;

	guard(raw_spinlock_irqsave)(&lock);
	if (WARN_ON_ONCE(used_slots == SLOTS))
		return false;
	for (slot = jhash2(calls, DEPTH, 0);; slot++) {
		path = &paths[slot % SLOTS];
		if (!path->has_failed || !memcmp(path->calls, calls, sizeof(calls)))
			break;
	}
	if (path->has_failed && !(path->may_fall_back && path->task == current->pid))
		return false;
	memcpy(path->calls, calls, sizeof(calls));
	path->task = current->pid;
	path->may_fall_back = !path->has_failed && !gfpflags_allow_blocking(flags);
	used_slots += !path->has_failed;
	path->has_failed = true;
	failures++;
	return true;
}

/* These return zero to have the function's result replaced. */

static int before_slab(struct kretprobe_instance *instance, struct pt_regs *regs)
{
	return !should_fail_here(regs, regs_get_kernel_argument(regs, 1));
}

static int before_page(struct kretprobe_instance *instance, struct pt_regs *regs)
{
	return !should_fail_here(regs, regs_get_kernel_argument(regs, 0));
}

static int fail(struct kretprobe_instance *instance, struct pt_regs *regs)
{
	/* One of the functions returns an error number, and the other a bool. */
	regs_set_return_value(regs, 1);
	return 0;
}

static struct kretprobe slab = {
	.kp.symbol_name = "should_failslab", .entry_handler = before_slab, .handler = fail,
};
static struct kretprobe page = {
	.kp.symbol_name = "should_fail_alloc_page", .entry_handler = before_page, .handler = fail,
};
static struct kretprobe *probes[] = { &slab, &page };
static struct notifier_block notifier = { .notifier_call = on_module };

static int paths_show(struct seq_file *file, void *unused)
{
	for (const struct call_path *path = paths; path < paths + SLOTS; path++) {
		for (int depth = 0; depth < DEPTH && path->calls[depth]; depth++) {
			u32 index = (path->calls[depth] >> TEXT_SHIFT) - 1;

			seq_printf(file, "%s:%s:%u ", modules[index / 2],
				   index % 2 ? ".init.text" : ".text",
				   path->calls[depth] & ((1 << TEXT_SHIFT) - 1));
		}
		if (path->has_failed)
			seq_putc(file, '\n');
	}
	return 0;
}
DEFINE_SHOW_ATTRIBUTE(paths);

static int __init probe_init(void)
{
	int error = register_kretprobes(probes, ARRAY_SIZE(probes));

	if (error)
		return error;
	register_module_notifier(&notifier);
	listing = debugfs_create_file("alloc_probe", 0400, NULL, NULL, &paths_fops);
	return 0;
}

static void __exit probe_exit(void)
{
	debugfs_remove(listing);
	unregister_module_notifier(&notifier);
	unregister_kretprobes(probes, ARRAY_SIZE(probes));
}

module_init(probe_init);
module_exit(probe_exit);
MODULE_DESCRIPTION("Fails each of rgni's allocations in turn");
MODULE_LICENSE("GPL");
