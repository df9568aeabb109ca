/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Management channels: small datagrams (MADs) that need no connection, and go on during a
 * quiesce. They may be lost, repeated or reordered, and the job key does not cover them.
 * Include <rgni.h>.
 *
 * Each channel with a matching filter gets one copy of a MAD. A Get or a Set that no filter
 * matches is answered with RGNI_MAD_UNSUPPORTED. Channels and filters are named by numbers that
 * are never used again, so a stale one gets -EBADF or -ENOENT.
 */
#ifndef _RGNI_CHANNEL_H
#define _RGNI_CHANNEL_H

#include <linux/types.h>

#define RGNI_MAD_DATA		128
#define RGNI_FIRST_ATTRIBUTE	0x0100	/* lower ones are rgni's own */
#define RGNI_MAD_UNSUPPORTED	0x000c
#define RGNI_MAX_CHANNEL_DEPTH	65536
#define RGNI_FOREVER		0xffffffffffffffffULL

enum rgni_mad_method {
	RGNI_MAD_GET = 0x01,
	RGNI_MAD_SET = 0x02,
	RGNI_MAD_SEND = 0x03,		/* has no answer */
	RGNI_MAD_GET_RESPONSE = 0x81,	/* answers both of the first two */
};

/* As on the wire. */
struct rgni_mad_header {
	u8 base_version;	/* rgni fills in these three */
	u8 mgmt_class;
	u8 class_version;
	u8 method;
	__be16 status;
	__be16 specific;
	__be32 agent;		/* rgni fills it in for a Get or a Set; an answer repeats it */
	__be32 tid;		/* the asker's choice; an answer repeats it */
	__be16 attribute;
	__be16 reserved;
	__be32 modifier;
};

struct rgni_mad {
	struct rgni_mad_header header;
	u32 source;		/* rgni fills in the channel's address */
	u32 destination;
	u32 len;
	u8 data[RGNI_MAD_DATA];
};

enum rgni_record_kind {
	RGNI_RECORD_ANY,	/* in a filter: the next two */
	RGNI_RECORD_EXTERNAL,	/* from the network */
	RGNI_RECORD_INTERNAL,	/* from rgni_channel_inject() */
	RGNI_RECORD_ERROR,	/* a Get or a Set of this node's that had no answer in time */
};

struct rgni_record {
	enum rgni_record_kind kind;
	u32 device;		/* as the index in struct rgni_port */
	u32 port;
	struct rgni_mad mad;
};

enum rgni_filter_flags {
	RGNI_FILTER_DEVICE = 1,	/* test that field */
	RGNI_FILTER_PORT = 2,
	RGNI_FILTER_QP = 4,
	RGNI_FILTER_ONCE = 8,	/* each record that is queued through it takes a user */
};

/* All tests must pass, and there must be one. */
struct rgni_filter {
	struct rgni_mad_header value;
	struct rgni_mad_header mask;	/* the bits of value that count */
	enum rgni_record_kind kind;
	u32 flags;
	u32 device;
	u32 port;		/* 1 to 255 */
	u32 qp;			/* only 1 */
	/*
	 * Optional, and asked last. It runs under the lock of all channels, so it must be quick and
	 * must not call rgni. It is not called once the filter or its channel is gone.
	 */
	bool (*admit)(void *context, const struct rgni_record *record);
	void *context;
};

struct rgni_channel_config {
	const char *name;	/* as for an interface; copied */
	u32 address;		/* one of this node's; the channel hears that address's port */
	u32 depth;		/* records that may wait; 0 is 512 */
	u32 reserved;		/* of those, the ones with buffers from the start; 0 is all */
};

/* matched is the sum of the next three. */
struct rgni_channel_counters {
	u64 matched;
	u64 queued;
	u64 overflowed;		/* found the channel full, and were dropped */
	u64 no_buffer;		/* found no buffer, and were dropped */
	u32 waiting;
	u32 high_water;
};

/**
 * rgni_channel_open() - Open a channel, which has no filter yet.
 *
 * If its device is removed, open another once the device is back.
 *
 * Return: 0; -ENODEV and the like, as for rgni_open(); -ENOBUFS past 4096 channels; -EINVAL;
 * -ENOMEM.
 */
int rgni_channel_open(const struct rgni_channel_config *config, u64 *channel);

/* Drops what waits, and ends every wait with -ESHUTDOWN. Return: 0 or -EBADF. */
int rgni_channel_close(u64 channel);

/**
 * rgni_channel_add_filter() - Add a filter, which is tried before the older ones.
 *
 * If the channel has an equal one, that gains a user instead.
 *
 * Return: 0; -EBADF; -EINVAL; -ENOBUFS past 16384 filters; -ENOMEM.
 */
int rgni_channel_add_filter(u64 channel, const struct rgni_filter *filter, u64 *id);

/**
 * rgni_channel_remove_filter() - Take a user from a filter, which goes with its last.
 * @purge: then also drop the waiting records that it matches and no other filter does
 *
 * Return: 0, -EBADF or -ENOENT.
 */
int rgni_channel_remove_filter(u64 channel, u64 id, bool purge);

/**
 * rgni_channel_send() - Send a MAD once.
 * @timeout_ms: for a Get or a Set, the wait after which an error record is made; or 0
 *
 * While the way to a new destination is looked up, only the last MAD for it is kept.
 *
 * Return: 0; -EBADF; -EINVAL; -ENOBUFS while 1024 wait for an answer or the device's queue is
 * full; -ENODEV; -ENOMEM; -EIO.
 */
int rgni_channel_send(u64 channel, const struct rgni_mad *mad, u32 timeout_ms);

/* Hands a MAD to this node's own channels. Return: the number of copies, -EBADF or -EINVAL. */
int rgni_channel_inject(u64 channel, const struct rgni_mad *mad);

/**
 * rgni_channel_receive() - Take the oldest record, and wait for one if need be.
 * @deadline_ns: on the clock of ktime_get_ns(); 0 does not wait, and RGNI_FOREVER has no limit
 *
 * Return: 0; -ETIMEDOUT; -ESHUTDOWN if the channel is closed meanwhile; -EINTR after a signal
 * or kthread_stop(); -EBADF; -EINVAL.
 */
int rgni_channel_receive(u64 channel, struct rgni_record *record, u64 deadline_ns);

/* Return: 0, -EBADF or -EINVAL. */
int rgni_channel_counters(u64 channel, struct rgni_channel_counters *counters);

#endif /* _RGNI_CHANNEL_H */
