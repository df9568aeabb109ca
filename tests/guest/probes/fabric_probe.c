// SPDX-License-Identifier: GPL-2.0
/*
 * Uses include/rgni.h as another module would. Writing a name to the parameter "run" runs that
 * case, and fails with the line that did not hold in the log.
 */

#include <linux/delay.h>
#include <linux/kthread.h>
#include <linux/mm.h>
#include <linux/module.h>
#include <rgni.h>

#define ATTRIBUTE	0x0200
#define NOBODY		0xc00002fe
#define ALL_RIGHTS	(RGNI_CAP_WRITE | RGNI_CAP_READ | RGNI_CAP_REMOTE_WRITE | RGNI_CAP_REMOTE_READ)
#define PATIENCE	(30 * NSEC_PER_SEC)

static unsigned int address, peer, attribute = ATTRIBUTE, method = RGNI_MAD_SEND;
module_param(address, hexint, 0644);
module_param(peer, hexint, 0644);
module_param(attribute, hexint, 0644);
module_param(method, hexint, 0644);

static bool failed;

#define CHECK(condition) ({								\
	bool holds = (condition);							\
	if (!holds) {									\
		pr_info("fabric_probe: line %d: %s is false\n", __LINE__, #condition);	\
		failed = true;								\
	}										\
	holds;										\
})

#define SOON(condition) ({								\
	u64 deadline = ktime_get_ns() + PATIENCE;					\
	while (!(condition) && ktime_get_ns() < deadline)				\
		msleep(2);								\
	CHECK(condition);								\
})

static struct domain {
	struct rgni_iface *iface;
	atomic_t endings, messages;
	struct rgni_atomic_result last;
	int cpu, close_in_callback, reset_in_callback;
} domains[2];

static u64 channels[2];
static struct task_struct *helper;
static int helper_result;

static void on_receive(void *context, const struct rgni_message *message)
{
	struct domain *domain = context;

	domain->cpu = raw_smp_processor_id();
	pr_info("fabric_probe: a message on node %d\n", page_to_nid(virt_to_page(message->header)));
	domain->close_in_callback = rgni_close(domain->iface);
	domain->reset_in_callback = rgni_reset_iface(domain->iface);
	atomic_inc_return(&domain->messages);
}

static void on_complete(void *context, void *token, const struct rgni_completion *completion)
{
}

static void on_atomic(void *context, u64 cookie, const struct rgni_atomic_result *result)
{
	struct domain *domain = context;

	domain->last = *result;
	atomic_inc_return(&domain->endings);
}

static const struct rgni_ops ops = {
	.receive = on_receive, .complete = on_complete, .atomic = on_atomic,
};

static struct rgni_config config_of(int index, u32 caps)
{
	static const struct cpumask *const anywhere;

	return (struct rgni_config) {
		.name = index ? "probe1" : "probe0", .address = address, .service = 0x70726f00 + index,
		.transfers = 1, .handshakes = 4, .queue_entries = 1024,
		.thread_cpus = &anywhere, .threads = 1,
		.tos = -1, .retry_count = 6, .rnr_retry_count = 7, .ack_timeout = 17,
		.settings = {
			.timeout = 60, .min_reconnect = 1, .max_reconnect = 1,
			.credits = 8, .poll_budget = 64,
		},
		.atomic_caps = caps, .atomic_bytes = caps ? 64 : 0,
	};
}

static int open_with(int index, const struct rgni_config *config)
{
	return rgni_open(config, &ops, &domains[index], &domains[index].iface);
}

static struct rgni_iface *open_domain(int index, u32 caps)
{
	struct rgni_config config = config_of(index, caps);

	CHECK(open_with(index, &config) == 0);
	return domains[index].iface;
}

static void clean_up(void)
{
	for (int index = 0; index < 2; index++) {
		rgni_close(domains[index].iface);
		rgni_channel_close(channels[index]);
	}
	if (helper)
		kthread_stop_put(helper);
	helper = NULL;
	memset(domains, 0, sizeof(domains));
}

static void start_helper(int (*work)(void *))
{
	struct task_struct *task = kthread_create(work, NULL, "fabric_probe");

	helper_result = 1;
	if (CHECK(!IS_ERR(task)))
		wake_up_process(helper = get_task_struct(task));
}

/* Posts to this node, and waits for the callback. */
static struct rgni_atomic_result apply(int index, struct rgni_atomic atomic)
{
	struct domain *domain = &domains[index];
	int before = atomic_read(&domain->endings);

	atomic.peer = address;
	if (CHECK(rgni_atomic(domain->iface, &atomic, 0) == 0))
		SOON(atomic_read_acquire(&domain->endings) == before + 1);
	return domain->last;
}

static void greet(int index)
{
	const struct rgni_request request = { .peer = address, .header = "x", .header_len = 1 };
	int before = atomic_read(&domains[index].messages);

	if (CHECK(rgni_submit(domains[index].iface, &request, NULL) == 0))
		SOON(atomic_read_acquire(&domains[index].messages) == before + 1);
}

static const struct rgni_atomic add_one = {
	.op = RGNI_SUM, .type = RGNI_U64, .flags = RGNI_ATOMIC_FETCH, .operand = 1,
};

static void atomics(void)
{
	struct rgni_iface *iface = open_domain(0, ALL_RIGHTS | RGNI_CAP_REMOTE_COUNT);
	struct rgni_atomic quiet = {
		.peer = address, .op = RGNI_SUM, .type = RGNI_I32, .flags = RGNI_ATOMIC_QUIET,
		.offset = 12, .operand = -1,
	};
	struct rgni_atomic fenced = add_one;
	struct rgni_atomic_counters counters;
	u32 count;
	u64 *words = rgni_atomic_words(iface, &count);

	if (!CHECK(words && count == 8))
		return;
	words[0] = 41;
	for (int n = 0; n < 5; n++)
		CHECK(rgni_atomic(iface, &quiet, 0) == 0);
	fenced.flags |= RGNI_ATOMIC_FENCE;
	CHECK(apply(0, fenced).value == 41 && words[0] == 42);
	CHECK(((s32 *)words)[3] == -5 && ((s32 *)words)[2] == 0);
	CHECK(atomic_read(&domains[0].endings) == 1);
	quiet.offset = 64;
	CHECK(apply(0, quiet).error == -ERANGE && !domains[0].last.unknown);

	rgni_clear_stats(iface);
	CHECK(rgni_reset_iface(iface) == 0 && apply(0, add_one).value == 42);
	CHECK(rgni_atomic_counters(iface, &counters) == 0);
	CHECK(counters.writes == 5 && counters.reads == 2 && counters.errors == 1);
	CHECK(counters.remote_writes == 5 && counters.remote_reads == 2);

	open_domain(1, ALL_RIGHTS & ~RGNI_CAP_REMOTE_WRITE);
	CHECK(apply(1, add_one).error == -EOPNOTSUPP);
	fenced.op = RGNI_READ;
	CHECK(apply(1, fenced).error == 0);
}

static void too_many_atomics(void)
{
	struct rgni_iface *iface = open_domain(0, ALL_RIGHTS);
	struct rgni_atomic atomic = add_one;
	int taken = 0;

	atomic.peer = NOBODY;
	while (taken < 5000 && rgni_atomic(iface, &atomic, 0) == 0)
		taken++;
	CHECK(taken == 4096 && rgni_atomic(iface, &atomic, 0) == -ENOSPC);
	rgni_shutdown(iface);
	SOON(atomic_read_acquire(&domains[0].endings) == taken);
	CHECK(domains[0].last.error == -ESHUTDOWN && !domains[0].last.unknown);
	CHECK(rgni_atomic(iface, &atomic, 0) == -ESHUTDOWN);
}

#define OPEN_FAILS(change, error) ({					\
	struct rgni_config config = config_of(1, 0);			\
	change;								\
	CHECK(open_with(1, &config) == (error));			\
})

#define ATOMIC_FAILS(change, error) ({					\
	struct rgni_atomic atomic = add_one;				\
	atomic.peer = address;						\
	change;								\
	CHECK(rgni_atomic(iface, &atomic, 0) == (error));		\
})

static void wrong_calls(void)
{
	const struct rgni_ops deaf = { .receive = on_receive, .complete = on_complete };
	struct rgni_config good = config_of(1, ALL_RIGHTS);
	struct rgni_iface *iface = open_domain(0, ALL_RIGHTS);
	struct rgni_health health;
	int cells = 0;
	u32 count;

	CHECK(rgni_open(NULL, &ops, NULL, &domains[1].iface) == -EINVAL);
	CHECK(rgni_open(&good, NULL, NULL, &domains[1].iface) == -EINVAL);
	CHECK(rgni_open(&good, &ops, NULL, NULL) == -EINVAL);
	OPEN_FAILS(config.atomic_caps = 32, -EINVAL);
	OPEN_FAILS(config.atomic_bytes = 12, -EINVAL);
	OPEN_FAILS(config.atomic_bytes = RGNI_MAX_ATOMIC_BYTES + 8, -EINVAL);
	OPEN_FAILS(config.service_level = 3, -EINVAL);
	OPEN_FAILS(config.service_level = RGNI_SL_SET | 16, -EINVAL);
	OPEN_FAILS(config.address = NOBODY, -ENODEV);
	OPEN_FAILS(config.device = "absent", -ENODEV);
	OPEN_FAILS((config.device = "absent", config.address = 0), -ENODEV);
	OPEN_FAILS(config.port = 2, -ENODEV);
	OPEN_FAILS(config.pkey = 0x8123, -ENXIO);

	CHECK(rgni_close(NULL) == -EINVAL && rgni_reset_iface(NULL) == -EINVAL);
	CHECK(rgni_submit(iface, NULL, NULL) == -EINVAL && rgni_configure(iface, NULL) == -EINVAL);
	CHECK(rgni_accept(iface, NULL, NULL, NULL) == -EINVAL && rgni_peer_at(NULL, 0, NULL) == -EINVAL);
	CHECK(rgni_peer_control(NULL, address, RGNI_ADD_PEER) == -EINVAL);
	CHECK(rgni_health(NULL, &health) == -EINVAL && rgni_health(iface, NULL) == -EINVAL);
	CHECK(rgni_port_at(0, NULL) == -EINVAL && rgni_wait_ports(NULL, 0) == -EINVAL);
	CHECK(rgni_atomic(iface, NULL, 0) == -EINVAL && rgni_atomic_counters(iface, NULL) == -EINVAL);
	CHECK(!rgni_atomic_words(iface, NULL) && !rgni_atomic_words(NULL, &count));
	rgni_shutdown(NULL);
	rgni_refuse(iface, NULL);
	rgni_report(iface, RGNI_REPORT_STATS, RGNI_ALL_PEERS, NULL);
	rgni_clear_stats(NULL);

	ATOMIC_FAILS(atomic.offset = 4, -EINVAL);
	ATOMIC_FAILS(atomic.flags = 16, -EINVAL);
	ATOMIC_FAILS(atomic.peer = RGNI_ALL_PEERS, -EINVAL);
	ATOMIC_FAILS(atomic.op = RGNI_MIN, -EOPNOTSUPP);
	ATOMIC_FAILS(atomic.type = 6, -EOPNOTSUPP);
	for (int n = 0; n < 16 * 16 * 2; n++)
		cells += rgni_atomic_supported(n % 16, n / 16 % 16, n / 256);
	CHECK(cells == 90);

	greet(0);
	CHECK(domains[0].close_in_callback == -EDEADLK && domains[0].reset_in_callback == -EDEADLK);
	CHECK(atomic_read(&domains[0].endings) == 0);
	CHECK(rgni_open(&good, &deaf, NULL, &domains[1].iface) == 0);
	iface = domains[1].iface;
	ATOMIC_FAILS(, -EINVAL);
}

static struct rgni_filter filter_of(u8 wanted)
{
	return (struct rgni_filter) {
		.value = { .method = wanted, .attribute = cpu_to_be16(attribute) },
		.mask = { .method = 0xff, .attribute = cpu_to_be16(0xffff) },
	};
}

static struct rgni_mad mad_of(u8 wanted, u32 destination, u32 tid)
{
	return (struct rgni_mad) {
		.header = { .method = wanted, .attribute = cpu_to_be16(attribute), .tid = cpu_to_be32(tid) },
		.destination = destination, .len = 1, .data = { tid },
	};
}

static u64 open_channel(int index, u32 depth, struct rgni_filter filter)
{
	const struct rgni_channel_config config = {
		.name = index ? "probe1" : "probe0", .address = address, .depth = depth,
	};
	u64 id = 0;

	CHECK(rgni_channel_open(&config, &channels[index]) == 0);
	CHECK(rgni_channel_add_filter(channels[index], &filter, &id) == 0);
	return id;
}

static int wait_for_ever(void *unused)
{
	struct rgni_record record;

	WRITE_ONCE(helper_result, rgni_channel_receive(channels[0], &record, RGNI_FOREVER));
	pr_info("fabric_probe: the wait ended with %d\n", helper_result);
	return 0;
}

/* Leaves a task waiting on a channel that nothing is sent to. */
static void block_reader(void)
{
	open_channel(0, 1, filter_of(RGNI_MAD_SET));
	start_helper(wait_for_ever);
	SOON(helper && READ_ONCE(helper->__state) == TASK_INTERRUPTIBLE);
}

static bool is_odd(void *context, const struct rgni_record *record)
{
	return record->mad.data[0] & 1;
}

/* Makes each allocation that a channel can need. */
static void open_picky_channel(void)
{
	struct rgni_filter odd = filter_of(RGNI_MAD_SEND);
	struct rgni_mad question = mad_of(RGNI_MAD_GET, address, 1);

	odd.admit = is_odd;
	open_channel(0, 8, odd);
	CHECK(rgni_channel_send(channels[0], &question, 100) == 0);
	rgni_channel_close(channels[0]);
}

static void local_channels(void)
{
	struct rgni_filter odd = filter_of(RGNI_MAD_SEND), bad = odd;
	struct rgni_channel_config config = { .name = "probe", .address = NOBODY };
	struct rgni_channel_counters counters;
	struct rgni_record record;
	struct rgni_mad mad;
	u64 id, twin, began;

	odd.admit = is_odd;
	open_channel(0, 2, filter_of(RGNI_MAD_SEND));
	id = open_channel(1, 8, odd);
	for (int tid = 0; tid < 4; tid++) {
		mad = mad_of(RGNI_MAD_SEND, address, tid);
		CHECK(rgni_channel_inject(channels[0], &mad) == (tid < 2) + tid % 2);
	}
	CHECK(rgni_channel_counters(channels[0], &counters) == 0);
	CHECK(counters.matched == 4 && counters.overflowed == 2 && counters.waiting == 2);
	CHECK(rgni_channel_receive(channels[1], &record, 0) == 0 && record.mad.data[0] == 1);
	CHECK(record.kind == RGNI_RECORD_INTERNAL && record.mad.source == address && record.port == 1);
	CHECK(rgni_channel_add_filter(channels[1], &odd, &twin) == 0 && twin == id);
	CHECK(rgni_channel_remove_filter(channels[1], id, true) == 0);
	CHECK(rgni_channel_remove_filter(channels[1], id, true) == 0);
	CHECK(rgni_channel_remove_filter(channels[1], id, true) == -ENOENT);
	began = ktime_get_ns();
	CHECK(rgni_channel_receive(channels[1], &record, began + 50 * NSEC_PER_MSEC) == -ETIMEDOUT);
	CHECK(ktime_get_ns() - began >= 50 * NSEC_PER_MSEC);

	CHECK(rgni_channel_open(&config, &id) == -ENODEV);
	config.address = address;
	config.depth = RGNI_MAX_CHANNEL_DEPTH + 1;
	CHECK(rgni_channel_open(&config, &id) == -EINVAL && rgni_channel_open(NULL, &id) == -EINVAL);
	bad.kind = 4;
	CHECK(rgni_channel_add_filter(channels[0], &bad, &id) == -EINVAL);
	bad = (struct rgni_filter) { .flags = RGNI_FILTER_QP, .qp = 0 };
	CHECK(rgni_channel_add_filter(channels[0], &bad, &id) == -EINVAL);
	CHECK(rgni_channel_send(channels[0], &mad, 10) == -EINVAL);
	mad.len = RGNI_MAD_DATA + 1;
	CHECK(rgni_channel_send(channels[0], &mad, 0) == -EINVAL);
	mad = mad_of(RGNI_MAD_SEND, address, 0);
	mad.header.attribute = cpu_to_be16(0x0010);
	CHECK(rgni_channel_send(channels[0], &mad, 0) == -EINVAL);

	clean_up();
	CHECK(rgni_channel_close(channels[0]) == -EBADF);
	CHECK(rgni_channel_receive(channels[0], &record, 0) == -EBADF);
	block_reader();
	CHECK(rgni_channel_close(channels[0]) == 0);
	SOON(READ_ONCE(helper_result) == -ESHUTDOWN);
}

/* The peer has rgni loaded, and no filter for the attribute. */
static void unanswered_questions(void)
{
	struct rgni_filter errors = { .kind = RGNI_RECORD_ERROR };
	struct rgni_record record;
	struct rgni_mad mad;

	open_channel(0, 8, filter_of(RGNI_MAD_GET_RESPONSE));
	open_channel(1, 8, errors);
	for (u8 asked = RGNI_MAD_GET; asked <= RGNI_MAD_SET; asked++) {
		mad = mad_of(RGNI_MAD_SEND, peer, 9);
		CHECK(rgni_channel_send(channels[0], &mad, 0) == 0);
		mad = mad_of(asked, peer, asked);
		CHECK(rgni_channel_send(channels[0], &mad, 3000) == 0);
		CHECK(rgni_channel_receive(channels[0], &record, ktime_get_ns() + PATIENCE) == 0);
		CHECK(record.kind == RGNI_RECORD_EXTERNAL && record.mad.source == peer);
		CHECK(record.mad.header.tid == mad.header.tid);
		CHECK(be16_to_cpu(record.mad.header.status) == RGNI_MAD_UNSUPPORTED);
	}
	mad = mad_of(RGNI_MAD_GET, NOBODY, 7);
	CHECK(rgni_channel_send(channels[0], &mad, 3100) == 0);
	CHECK(rgni_channel_receive(channels[1], &record, ktime_get_ns() + PATIENCE) == 0);
	CHECK(record.mad.destination == NOBODY && record.mad.header.tid == mad.header.tid);
	CHECK(rgni_channel_receive(channels[0], &record, 0) == -ETIMEDOUT);
}

static void open_deaf_channel(void)
{
	open_channel(0, 16, filter_of(method));
}

static int send_for_ever(void *unused)
{
	struct rgni_mad mad = mad_of(method, peer, 0);

	while (!kthread_should_stop()) {
		for (int n = 0; n < 8; n++)
			rgni_channel_send(channels[0], &mad, 0);
		msleep(8);
	}
	return 0;
}

static void flood(void)
{
	open_channel(0, 1, filter_of(RGNI_MAD_SET));
	start_helper(send_for_ever);
}

static void open_by_device(void)
{
	struct rgni_config config = config_of(0, ALL_RIGHTS);
	struct rgni_port port;
	u32 count;

	if (!CHECK(rgni_port_at(0, &port) == 0))
		return;
	CHECK(port.usable && port.active && port.link_layer == RGNI_ROCE && port.address == address);
	CHECK(port.mtu == 4096 && port.pkeys[0] == 0xffff && !port.pkeys[1] && port.max_qp > 1000);
	config.address = 0;
	config.device = port.device;
	config.port = port.port;
	config.pkey = port.pkeys[0];
	config.service_level = RGNI_SL_SET | 3;
	if (!CHECK(open_with(0, &config) == 0))
		return;
	greet(0);
	pr_info("fabric_probe: port on node %d, thread on node %d, words on node %d\n",
		port.numa_node, cpu_to_node(domains[0].cpu),
		page_to_nid(virt_to_page(rgni_atomic_words(domains[0].iface, &count))));
}

static void open_two(void)
{
	open_domain(0, 0);
	open_domain(1, 0);
}

static void greet_both(void)
{
	greet(0);
	greet(1);
}

static void shut_first(void)
{
	rgni_shutdown(domains[0].iface);
}

static int follow_ports(void *unused)
{
	struct rgni_port port;
	u64 generation = 0;
	int count, error;

	while (!rgni_wait_ports(&generation, RGNI_FOREVER)) {
		for (count = 0; (error = rgni_port_at(count, &port)) != -ENOENT; count++)
			pr_info("fabric_probe: found %s\n", error ? "a dying port" : port.device);
		pr_info("fabric_probe: %d ports\n", count);
	}
	return 0;
}

static void watch_ports(void)
{
	start_helper(follow_ports);
}

#define CASE(name) { #name, name }

static const struct {
	const char *name;
	void (*run)(void);
} cases[] = {
	CASE(atomics), CASE(too_many_atomics), CASE(wrong_calls), CASE(local_channels),
	CASE(unanswered_questions), CASE(block_reader), CASE(open_deaf_channel), CASE(flood),
	CASE(open_by_device), CASE(open_two), CASE(greet_both), CASE(shut_first),
	CASE(watch_ports), CASE(open_picky_channel), CASE(clean_up),
};

static int run(const char *name, const struct kernel_param *parameter)
{
	for (int index = 0; index < ARRAY_SIZE(cases); index++) {
		if (sysfs_streq(name, cases[index].name)) {
			failed = false;
			cases[index].run();
			return failed ? -EILSEQ : 0;
		}
	}
	return -ENOENT;
}

static int show_health(char *text, const struct kernel_param *parameter)
{
	struct rgni_health health;
	int len = 0;

	for (int index = 0; index < 2 && !rgni_health(domains[index].iface, &health); index++)
		len += sysfs_emit_at(text, len, "%u|%u|%s\n", health.ailments, health.events,
				     health.reason);
	return len;
}

module_param_call(run, run, NULL, NULL, 0200);
module_param_call(health, NULL, show_health, NULL, 0400);

module_exit(clean_up);
MODULE_DESCRIPTION("Calls rgni's C interface");
MODULE_LICENSE("GPL");
