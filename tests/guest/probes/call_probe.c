// SPDX-License-Identifier: GPL-2.0
/* Shows what no tool does: the retry settings of queue pairs, and how often rgni's threads yield. */

#include <linux/kprobes.h>
#include <linux/module.h>
#include <rdma/ib_verbs.h>

static unsigned long yields;
module_param(yields, ulong, 0644);

static int on_modify(struct kprobe *probe, struct pt_regs *regs)
{
	const struct ib_qp_attr *attr = (void *)regs_get_kernel_argument(regs, 1);

	if (regs_get_kernel_argument(regs, 2) & IB_QP_RNR_RETRY)
		pr_info("call_probe: retry_count=%u rnr_retry_count=%u ack_timeout=%u\n",
			attr->retry_cnt, attr->rnr_retry, attr->timeout);
	return 0;
}

static int on_yield(struct kprobe *probe, struct pt_regs *regs)
{
	yields++;
	return 0;
}

static struct kprobe modify = { .symbol_name = "ib_modify_qp", .pre_handler = on_modify };
static struct kprobe yielding = { .symbol_name = "rgni:rgni_cond_resched", .pre_handler = on_yield };
static struct kprobe *probes[] = { &modify, &yielding };

static int __init probe_init(void)
{
	return register_kprobes(probes, ARRAY_SIZE(probes));
}

static void __exit probe_exit(void)
{
	unregister_kprobes(probes, ARRAY_SIZE(probes));
}

module_init(probe_init);
module_exit(probe_exit);
MODULE_DESCRIPTION("Watches calls that rgni makes");
MODULE_LICENSE("GPL");
