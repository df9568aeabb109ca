// SPDX-License-Identifier: GPL-2.0
/*
 * A guest book on rgni's fabric. Each node has one word, which counts its visitors.
 *
 * Loaded with peer=ADDRESS, the module visits that node: it asks for the node's motto over a
 * management channel, adds one to the node's word, and sends a greeting. It works with the
 * example in Rust.
 */

#define pr_fmt(fmt) KBUILD_MODNAME ": " fmt

#include <linux/completion.h>
#include <linux/kthread.h>
#include <linux/module.h>
#include <rgni.h>

#define SERVICE		0x626f6f6b
#define MOTTO		RGNI_FIRST_ATTRIBUTE

static const char motto[] = "written in C";

static unsigned int peer;
module_param(peer, hexint, 0444);
MODULE_PARM_DESC(peer, "The IPv4 address to visit, such as 0xc0000202");

static struct rgni_iface *iface;
static u64 questions;
static struct task_struct *clerk;

/* The token of a message, and the cookie of an atomic. */
struct outcome {
	struct completion done;
	int error;
	u64 value;
};

static void on_receive(void *context, const struct rgni_message *message)
{
	u32 count;

	if (message->kind != RGNI_ARRIVED_IMMEDIATE)
		return rgni_refuse(iface, &message->ticket);
	pr_info("visitor %llu says %.*s\n", READ_ONCE(*rgni_atomic_words(iface, &count)),
		(int)message->header_len, (const char *)message->header);
}

static void on_complete(void *context, void *token, const struct rgni_completion *completion)
{
	struct outcome *outcome = token;

	outcome->error = completion->error;
	complete(&outcome->done);
}

static void on_atomic(void *context, u64 cookie, const struct rgni_atomic_result *result)
{
	struct outcome *outcome = (void *)(uintptr_t)cookie;

	outcome->error = result->error;
	outcome->value = result->value;
	complete(&outcome->done);
}

/* rgni ends all that it has taken in bounded time. */
static int await(int posted, struct outcome *outcome)
{
	if (posted)
		return posted;
	wait_for_completion(&outcome->done);
	return outcome->error;
}

static int open_channel(u32 address, enum rgni_mad_method method, u64 *channel)
{
	const struct rgni_channel_config config = {
		.name = "motto", .address = address, .depth = 8,
	};
	const struct rgni_filter filter = {
		.value = { .method = method, .attribute = cpu_to_be16(MOTTO) },
		.mask = { .method = 0xff, .attribute = cpu_to_be16(0xffff) },
	};
	int error = rgni_channel_open(&config, channel);
	u64 id;

	if (error)
		return error;
	error = rgni_channel_add_filter(*channel, &filter, &id);
	if (error)
		rgni_channel_close(*channel);
	return error;
}

static int answer_questions(void *unused)
{
	struct rgni_record record;

	/* kthread_stop() ends the wait. */
	while (!kthread_should_stop()) {
		if (rgni_channel_receive(questions, &record, RGNI_FOREVER))
			continue;
		record.mad.header.method = RGNI_MAD_GET_RESPONSE;
		record.mad.destination = record.mad.source;
		record.mad.len = strscpy((char *)record.mad.data, motto, RGNI_MAD_DATA);
		rgni_channel_send(questions, &record.mad, 0);
	}
	return 0;
}

static int ask_motto(u32 address)
{
	const struct rgni_mad question = {
		.header = { .method = RGNI_MAD_GET, .attribute = cpu_to_be16(MOTTO) },
		.destination = peer,
	};
	struct rgni_record answer;
	int error, tries = 10;
	u64 answers;

	error = open_channel(address, RGNI_MAD_GET_RESPONSE, &answers);
	if (error)
		return error;
	/* Either datagram may be lost. */
	do {
		error = rgni_channel_send(answers, &question, 0) ?:
			rgni_channel_receive(answers, &answer, ktime_get_ns() + NSEC_PER_SEC);
	} while (error == -ETIMEDOUT && --tries);
	rgni_channel_close(answers);
	if (error)
		return error;
	if (answer.mad.header.status)
		return -EOPNOTSUPP;
	pr_info("the peer is %.*s\n", (int)answer.mad.len, answer.mad.data);
	return 0;
}

static int visit(u32 address)
{
	const struct rgni_atomic sign = {
		.peer = peer, .op = RGNI_SUM, .type = RGNI_U64, .flags = RGNI_ATOMIC_FETCH,
		.operand = 1,
	};
	const struct rgni_request greeting = {
		.peer = peer, .op = RGNI_PUT, .flags = RGNI_CONFIRM,
		.header = "hello from C", .header_len = 12,
	};
	struct outcome outcome = { .done = COMPLETION_INITIALIZER_ONSTACK(outcome.done) };
	int error;

	error = ask_motto(address) ?:
		await(rgni_atomic(iface, &sign, (uintptr_t)&outcome), &outcome) ?:
		await(rgni_submit(iface, &greeting, &outcome), &outcome);
	if (!error)
		pr_info("%llu came before us\n", outcome.value);
	return error;
}

static int open_interface(const struct rgni_port *port)
{
	static const struct rgni_ops ops = {
		.receive = on_receive, .complete = on_complete, .atomic = on_atomic,
	};
	const struct cpumask *near_the_device = NULL;
	const struct rgni_config config = {
		.name = "book", .service = SERVICE, .device = port->device, .port = port->port,
		.transfers = 1, .handshakes = 16, .queue_entries = 1024,
		.thread_cpus = &near_the_device, .threads = 1,
		.tos = -1, .retry_count = 6, .rnr_retry_count = 7, .ack_timeout = 16,
		.settings = {
			.timeout = 30, .min_reconnect = 1, .max_reconnect = 4,
			.credits = 8, .poll_budget = 64,
		},
		.atomic_caps = RGNI_CAP_WRITE | RGNI_CAP_READ |
			       RGNI_CAP_REMOTE_WRITE | RGNI_CAP_REMOTE_READ,
		.atomic_bytes = sizeof(u64),
	};

	return rgni_open(&config, &ops, NULL, &iface);
}

static int __init example_init(void)
{
	struct rgni_port port;
	u32 index = 0;
	int error;

	do {
		if (rgni_port_at(index++, &port))
			return -ENODEV;
	} while (!port.usable || !port.address);

	error = open_interface(&port);
	if (error)
		return error;
	error = open_channel(port.address, RGNI_MAD_GET, &questions);
	if (error)
		goto close_interface;
	clerk = kthread_run(answer_questions, NULL, KBUILD_MODNAME);
	error = PTR_ERR_OR_ZERO(clerk);
	if (error)
		goto close_channel;
	error = peer ? visit(port.address) : 0;
	if (!error)
		return 0;

	kthread_stop(clerk);
close_channel:
	rgni_channel_close(questions);
close_interface:
	rgni_close(iface);
	return error;
}

static void __exit example_exit(void)
{
	kthread_stop(clerk);
	rgni_channel_close(questions);
	rgni_close(iface);
}

module_init(example_init);
module_exit(example_exit);
MODULE_DESCRIPTION("Example of rgni's C interface");
MODULE_LICENSE("GPL");
