/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The fabric of rgni.ko, for other kernel modules: here its interfaces and messages, and in
 * the headers below its atomics, management channels and ports. Zero each structure before
 * filling it in, since later releases may append fields.
 *
 * A wrong argument, a NULL among them, gets -EINVAL; a function without a result does nothing.
 * Every function may sleep. Callbacks run in rgni's threads with no lock held
 * and with reclaim I/O disabled. They may call any function but rgni_close(),
 * rgni_quiesce() and the two resets, and should not block for long: other peers
 * wait meanwhile. Addresses are IPv4, in host byte order.
 */
#ifndef _RGNI_H
#define _RGNI_H

#include <linux/bvec.h>
#include <linux/cpumask.h>
#include <linux/dma-direction.h>
#include <linux/types.h>

#include "rgni_atomic.h"
#include "rgni_channel.h"
#include "rgni_port.h"

#define RGNI_MAX_HEADER		128
#define RGNI_MAX_PAYLOAD	1048576
#define RGNI_MAX_IMMEDIATE	65536
#define RGNI_ALL_PEERS		0
#define RGNI_SL_SET		0x80

/* One service on one network interface, with verbs objects of its own: a domain. */
struct rgni_iface;

/* What may change while an interface is open. Times are in seconds. */
struct rgni_settings {
	u32 timeout;		/* a peer's silence and a message's wait, 5 to 3600 */
	u32 min_reconnect;	/* first back-off between new sessions */
	u32 max_reconnect;	/* longest back-off */
	u32 credits;		/* most message credits granted to one peer */
	u32 checksum;		/* 0 none, 1 headers, 2 immediate payloads too, 3 bulk too */
	u32 checksum_dump;	/* on a mismatch: 1 logs the peer's state, 2 also the bytes */
	u32 poll_budget;	/* events that a thread handles between yields */
	u32 bulk_mib;		/* limit on bulk MiB/s, or 0; the threads get equal shares */
	u32 bulk_periods;	/* periods a second in which it is applied; 0 lifts it */
	bool reverse_put;	/* the target reads a PUT */
	bool reverse_get;	/* the initiator reads a GET */
	bool reconnect_when_idle; /* after a time-out, reconnect with nothing to send */
	bool wait_for_peer;	/* after a time-out, fail sends until the peer calls */
};

struct rgni_config {
	const char *name;	/* for logs and status files, such as "gip0"; copied */
	int ifindex;		/* of the interface, in the initial namespace; 0 finds it */
	u32 address;		/* one of that interface's; with device on RoCE, 0 finds it */
	u32 service;		/* peers must use the same; unique on the address */
	u32 cookie;		/* the job key; peers must use the same */
	u32 max_immediate;	/* largest payload that travels with its header */
	u32 transfers;		/* bulk transfers in progress with one peer */
	u32 handshakes;		/* handshakes in progress that peers started */
	u32 queue_entries;	/* of each thread's completion queue */
	/*
	 * One thread for each mask, which it runs on; a NULL mask is the device's NUMA node.
	 * Peers are shared out among the threads.
	 */
	const struct cpumask *const *thread_cpus;
	u32 threads;
	int nice;		/* of those threads */
	int tos;		/* traffic class, or -1 for the port's default */
	u8 retry_count;		/* retransmissions before a queue pair fails, 0 to 7 */
	u8 rnr_retry_count;	/* likewise when the peer has no buffer; 7 is no limit */
	u8 ack_timeout;		/* wait before one: 4.096 us * 2^n, 1 to 31; fitted to timeout */
	struct rgni_settings settings;
	const char *device;	/* the verbs device that the address must be on, or NULL */
	u32 port;		/* of that device, or 0 for any */
	u16 pkey;		/* the partition, or 0 for the interface's; peers must agree */
	u8 service_level;	/* RGNI_SL_SET | 0 to 15, or 0 for the route's */
	u32 atomic_caps;	/* of enum rgni_atomic_caps */
	u32 atomic_bytes;	/* of our words: a multiple of 8 up to RGNI_MAX_ATOMIC_BYTES */
};

struct device;
struct scatterlist;

/* Maps device memory that the DMA API does not know, such as a GPU's. Neither may call rgni. */
struct rgni_dma_ops {
	/* Each entry lies in one page. Return: the number of segments, or at most 0 on failure. */
	int (*map)(struct device *device, struct scatterlist *list, int entries,
		   enum dma_data_direction direction);
	/* The result is ignored. */
	int (*unmap)(struct device *device, struct scatterlist *list, int entries,
		     enum dma_data_direction direction);
};

/* The caller's pages. They, the array and dma_ops are rgni's until the completion. */
struct rgni_payload {
	const struct bio_vec *bvec;
	u32 count;		/* entries; any may start or end inside its page */
	u32 offset;		/* of the first byte; may lie beyond the first entry */
	u32 len;		/* 0 to RGNI_MAX_PAYLOAD */
	bool device_memory;	/* the CPU must not touch it; -EFAULT on a software device */
	const struct rgni_dma_ops *dma_ops; /* for device memory, or NULL for the DMA API */
};

enum rgni_op {
	RGNI_PUT,		/* the payload is the source */
	RGNI_GET,		/* the payload is the sink */
};

enum rgni_flags {
	/* Use RDMA however small the payload is. */
	RGNI_BULK = 1,
	/* There is another way to the peer: while this one is down, fail as RGNI_NOT_SENT. */
	RGNI_FAIL_FAST = 2,
	/*
	 * An immediate message completes when the peer's device has it, and rgni keeps a copy
	 * to repeat. With this flag it completes, like bulk, when the peer's software has it.
	 */
	RGNI_CONFIRM = 4,
	/* Like RGNI_FAIL_FAST, but only for a fault of this node's port or device. */
	RGNI_FAIL_FAST_LOCAL = 8,
	/* Likewise, only for a fault of the peer or of the path. */
	RGNI_FAIL_FAST_REMOTE = 16,
};

struct rgni_request {
	u32 peer;
	enum rgni_op op;
	u32 flags;
	const void *header;	/* copied */
	u32 header_len;		/* at most RGNI_MAX_HEADER */
	struct rgni_payload payload;
};

/* What is known of a message that ended. */
enum rgni_fate {
	RGNI_DELIVERED,
	RGNI_NOT_SENT,		/* it surely never left, so it can be sent another way */
	RGNI_REFUSED,		/* the peer saw the request and turned it down */
	RGNI_UNKNOWN,		/* the peer may have taken it */
};

struct rgni_completion {
	enum rgni_fate fate;
	int error;		/* 0 if delivered, else a negative errno */
	bool local_fault;	/* the cause lies with this node or its link */
	u32 len;		/* bytes moved, no more than the payload's */
};

/* Names a peer's bulk request until it is accepted or refused. It may go stale. */
struct rgni_ticket {
	u64 opaque[3];
};

enum rgni_arrival {
	RGNI_ARRIVED_IMMEDIATE,	/* data holds len bytes */
	RGNI_ARRIVED_PUT,	/* the peer has len bytes for us */
	RGNI_ARRIVED_GET,	/* the peer has room for len bytes */
};

/* The pointers are valid during the callback only. */
struct rgni_message {
	u32 peer;
	enum rgni_arrival kind;
	const void *header;
	u32 header_len;
	const void *data;
	u32 len;
	struct rgni_ticket ticket;
};

enum rgni_event {
	RGNI_PEER_UP,		/* a session with the peer began */
	RGNI_PEER_DOWN,		/* it expired, or none could be started; this node is at
				 * fault if the error is -ENETDOWN or -ENOBUFS */
	RGNI_LINK_UP,		/* the interface and its verbs device work again */
	RGNI_LINK_DOWN,
	RGNI_QUIESCED,
	RGNI_RESUMED,
	RGNI_DEVICE_ERROR,	/* a reset follows */
	RGNI_RESET_DONE,
};

struct rgni_ops {
	/* Once for each message, in the order in which its peer submitted them. */
	void (*receive)(void *context, const struct rgni_message *message);
	/* Once for each call of rgni_submit() or rgni_accept() that returned 0. */
	void (*complete)(void *context, void *token, const struct rgni_completion *completion);
	/* Optional. peer is 0 where the event has none. */
	void (*event)(void *context, enum rgni_event event, u32 peer, int error);
	/* Needed for rgni_atomic(), and then called once for each call that returned 0. */
	void (*atomic)(void *context, u64 cookie, const struct rgni_atomic_result *result);
};

/**
 * rgni_interface_node() - Find the NUMA node of the verbs device behind an interface.
 *
 * Return: 0, or the error that rgni_open() would give for this interface.
 */
int rgni_interface_node(int ifindex, u32 address, int *node);

/**
 * rgni_open() - Start a service on an interface.
 * @iface: set before the first callback, which can come before the return
 *
 * The link counts as up until RGNI_LINK_DOWN says otherwise.
 *
 * Return: 0; -ENODEV without a verbs device; -EPROTONOSUPPORT for an iWARP one;
 * -ENXIO if the port lacks the P_Key; -EOPNOTSUPP if the device lacks a feature;
 * -EADDRINUSE; -EINVAL; -ENOMEM. The log names the cause and the cure.
 */
int rgni_open(const struct rgni_config *config, const struct rgni_ops *ops, void *context,
	      struct rgni_iface **iface);

/* Closes all sessions, fails what waits and refuses more, also during a quiesce. */
void rgni_shutdown(struct rgni_iface *iface);

/*
 * Shuts down, waits for every completion, and frees. No callback runs after the return.
 * Return: 0; or -EINVAL, or -EDEADLK in a callback, and nothing is done.
 */
int rgni_close(struct rgni_iface *iface);

int rgni_configure(struct rgni_iface *iface, const struct rgni_settings *settings);

/**
 * rgni_submit() - Send a header, and put or get a payload. Connects if need be.
 *
 * Return: 0, and the completion follows in bounded time, perhaps before the return;
 * or -EINVAL, -ENOMEM, -ENOBUFS or -ESHUTDOWN, and nothing was sent.
 */
int rgni_submit(struct rgni_iface *iface, const struct rgni_request *request, void *token);

/**
 * rgni_accept() - Give the pages for a peer's bulk request.
 * @payload: the sink of a PUT or the source of a GET; it may be shorter than asked, or empty
 *
 * Return: as rgni_submit(), or -ESTALE if the request has ended meanwhile. After an
 * error the ticket is used up as well.
 */
int rgni_accept(struct rgni_iface *iface, const struct rgni_ticket *ticket,
		const struct rgni_payload *payload, void *token);

/* Turns a request down. Its initiator sees RGNI_REFUSED and -ENOENT. */
void rgni_refuse(struct rgni_iface *iface, const struct rgni_ticket *ticket);

/**
 * rgni_hold() - Say that an immediate message was copied aside, and cannot be used yet.
 * @limit: with so many held, the peer starts no more messages until half are released
 * @spare: so many more may come if the peer has paused us too, and nothing is released for 2 s
 *
 * Call it in receive(). The frames that are on their way when the pause begins still arrive.
 * A hold outlives its session.
 *
 * Return: 0, or -ENOENT if the peer is not listed.
 */
int rgni_hold(struct rgni_iface *iface, u32 peer, u32 limit, u32 spare);

/* Ends one hold. Return: 0, or -ENOENT if the peer has none. */
int rgni_release(struct rgni_iface *iface, u32 peer);

enum rgni_peer_state {
	RGNI_PEER_IDLE,
	RGNI_PEER_CONNECTING,
	RGNI_PEER_CONNECTED,
	RGNI_PEER_SUSPENDED,	/* the session waits for a new queue pair */
	RGNI_PEER_QUIESCED,	/* the peer announced a pause */
	RGNI_PEER_CLOSING,
	RGNI_PEER_BACKING_OFF,	/* an attempt failed, so sends fail at once for a while */
	RGNI_PEER_MARKED_DOWN,
};

struct rgni_peer_info {
	u32 address;
	enum rgni_peer_state state;
	u64 incarnation;
	u64 sent;		/* frames in this session */
	u64 received;
	u32 queued;		/* messages that have not left */
	u32 unacknowledged;	/* frames */
	u32 transfers;		/* bulk, in progress */
	u32 credits;		/* ours to spend */
};

/* Return: 0, or -ENOENT if index is past the last peer. */
int rgni_peer_at(struct rgni_iface *iface, u32 index, struct rgni_peer_info *info);

enum rgni_peer_command {
	RGNI_ADD_PEER,		/* list it, without connecting */
	RGNI_DISCONNECT,	/* close its session and fail what waits */
	RGNI_DELETE_PEER,	/* the same, and forget it */
	RGNI_CLEAR_BACKOFF,
	RGNI_MARK_DOWN,		/* disconnect, and fail sends until it calls or is marked up */
	RGNI_MARK_UP,
};

/*
 * peer may be RGNI_ALL_PEERS. Outside a callback, waits until the sessions have closed.
 * Return: 0, -ENOENT or -ENOMEM.
 */
int rgni_peer_control(struct rgni_iface *iface, u32 peer, enum rgni_peer_command command);

/*
 * The rest acts on all interfaces of the node.
 */

/* The longest quiesce, in seconds. Does not sleep. */
u32 rgni_quiesce_limit(void);

/* Drains and pauses, for 1 to rgni_quiesce_limit() seconds. Return: 0 or -EINVAL. */
int rgni_quiesce(u32 seconds);
void rgni_resume(void);
bool rgni_is_quiesced(void);

/* Rebuilds all verbs objects, and waits for that. Sessions carry on. */
int rgni_reset(void);

enum rgni_report {
	RGNI_REPORT_STATS,
	RGNI_REPORT_PEERS,
	RGNI_REPORT_SESSIONS,
};

struct seq_file;

/* Prints one interface's part of a status file, for one peer or RGNI_ALL_PEERS. */
void rgni_report(struct rgni_iface *iface, enum rgni_report report, u32 peer,
		 struct seq_file *file);
void rgni_clear_stats(struct rgni_iface *iface);

/*
 * Lets a second facility arm fault points: while *armed is not zero, each point asks
 * hit(), which must not sleep or call rgni. Both NULL removes the hook, and waits until
 * no call is running.
 */
void rgni_set_fault_hook(const unsigned long *armed, bool (*hit)(u32 point));

#endif /* _RGNI_H */
