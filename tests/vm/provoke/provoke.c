// SPDX-License-Identifier: GPL-2.0
/* Misbehaves on request, to show that the cluster notices. */

#include <kunit/test.h>
#include <linux/module.h>

static bool warn, hang, fail_case;
module_param(warn, bool, 0);
module_param(hang, bool, 0);
module_param(fail_case, bool, 0);

static void fails_on_request(struct kunit *test)
{
	KUNIT_EXPECT_FALSE(test, fail_case);
}

static struct kunit_case provoke_cases[] = {
	KUNIT_CASE(fails_on_request),
	{}
};

static struct kunit_suite provoke_suite = {
	.name = "provoke",
	.test_cases = provoke_cases,
};
kunit_test_suite(provoke_suite);

static int __init provoke_init(void)
{
	WARN_ON(warn);
	if (hang) {
		local_irq_disable();
		for (;;)
			cpu_relax();
	}
	return 0;
}
module_init(provoke_init);

static void __exit provoke_exit(void)
{
}
module_exit(provoke_exit);

MODULE_DESCRIPTION("Faults for the cluster to find");
MODULE_LICENSE("GPL");
