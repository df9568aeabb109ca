// SPDX-License-Identifier: GPL-2.0
/*
 * Opens an interface on each of "count" addresses from "first" on, so that one guest can stand
 * for many nodes. Each write of an address to "greet" has all of them send it a message.
 * While "chatter" is set, each message that has been confirmed is followed by another.
 */

#include <linux/module.h>
#include <rgni.h>

#define SERVICE		0x63726f77

static unsigned int first, count = 1, queue_entries = 64, timeout = 60;
module_param(first, hexint, 0);
module_param(count, uint, 0);
module_param(queue_entries, uint, 0);
module_param(timeout, uint, 0);

static bool chatter;
module_param(chatter, bool, 0600);

static struct rgni_iface **ifaces;
static struct rgni_request greeting = { .op = RGNI_PUT, .flags = RGNI_CONFIRM };

static void on_receive(void *context, const struct rgni_message *message)
{
	if (message->kind != RGNI_ARRIVED_IMMEDIATE)
		rgni_refuse(*(struct rgni_iface **)context, &message->ticket);
}

/* The interfaces' counters tell how it went. */
static void on_complete(void *context, void *token, const struct rgni_completion *completion)
{
	if (READ_ONCE(chatter) && !completion->error)
		rgni_submit(*(struct rgni_iface **)context, &greeting, NULL);
}

static int greet(const char *text, const struct kernel_param *parameter)
{
	int error = kstrtou32(text, 0, &greeting.peer);

	for (u32 index = 0; !error && index < count; index++)
		error = ifaces && ifaces[index] ? rgni_submit(ifaces[index], &greeting, NULL) : -ENODEV;
	return error;
}
module_param_call(greet, greet, NULL, NULL, 0200);

static int open_interface(u32 index)
{
	static const struct rgni_ops ops = { .receive = on_receive, .complete = on_complete };
	const struct cpumask *anywhere = NULL;
	char name[16];
	const struct rgni_config config = {
		.name = name, .address = first + index, .service = SERVICE,
		.max_immediate = 8192, .transfers = 16, .handshakes = 64,
		.queue_entries = queue_entries, .thread_cpus = &anywhere, .threads = 1,
		.tos = -1, .retry_count = 6, .rnr_retry_count = 7, .ack_timeout = 16,
		.settings = {
			.timeout = timeout, .min_reconnect = 1, .max_reconnect = 30,
			.credits = 32, .poll_budget = 100,
		},
	};

	snprintf(name, sizeof(name), "crowd%u", index);
	return rgni_open(&config, &ops, &ifaces[index], &ifaces[index]);
}

static void close_all(void)
{
	for (u32 index = 0; index < count && ifaces[index]; index++)
		rgni_close(ifaces[index]);
	kvfree(ifaces);
}

static int __init probe_init(void)
{
	int error = 0;

	ifaces = kvcalloc(count, sizeof(*ifaces), GFP_KERNEL);
	if (!ifaces)
		return -ENOMEM;
	for (u32 index = 0; !error && index < count; index++)
		error = open_interface(index);
	if (error)
		close_all();
	return error;
}

module_init(probe_init);
module_exit(close_all);
MODULE_DESCRIPTION("Stands for many nodes");
MODULE_LICENSE("GPL");
