/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Atomic operations on a peer's words. Include <rgni.h>.
 *
 * An interface may have words, which rgni allocates and zeroes at rgni_open(). Each atomic
 * takes effect at most once. Those of one interface on one word do so in the order of
 * posting; nothing else is ordered without RGNI_ATOMIC_FENCE.
 */
#ifndef _RGNI_ATOMIC_H
#define _RGNI_ATOMIC_H

#include <linux/types.h>

#define RGNI_MAX_ATOMIC_BYTES	65536

struct rgni_iface;

/*
 * An atomic that both changes and fetches needs both rights, on both sides. A device with
 * RGNI_ATOMICS_DEVICE cannot tell the two apart, so there it is the initiator that checks.
 */
enum rgni_atomic_caps {
	RGNI_CAP_WRITE = 1,		/* we may change a peer's words */
	RGNI_CAP_READ = 2,		/* we may fetch them */
	RGNI_CAP_REMOTE_WRITE = 4,	/* peers may change ours */
	RGNI_CAP_REMOTE_READ = 8,	/* peers may fetch them */
	RGNI_CAP_REMOTE_COUNT = 16,	/* count what they did; a message follows each verb */
};

enum rgni_atomic_op {
	RGNI_MIN,		/* signed and float; a number beats a NaN, and -0 is below +0 */
	RGNI_MAX,
	RGNI_SUM,		/* integers wrap; floats round to nearest, ties to even */
	RGNI_OR,		/* integers only, like the next two */
	RGNI_AND,
	RGNI_XOR,
	RGNI_WRITE,
	RGNI_READ,		/* needs RGNI_ATOMIC_FETCH, like the next two */
	RGNI_COMPARE_SWAP,	/* operand, if the old value has the bits of second */
	RGNI_MASKED_SWAP,	/* (old & ~second) | (operand & second) */
	RGNI_AND_XOR,		/* (old & operand) ^ second; integers only */
};

/* Values travel as their bits. The upper half of a 32-bit operand is ignored. */
enum rgni_atomic_type {
	RGNI_I32,
	RGNI_U32,
	RGNI_I64,
	RGNI_U64,
	RGNI_F32,
	RGNI_F64,
};

enum rgni_atomic_flags {
	/* Return the old value. */
	RGNI_ATOMIC_FETCH = 1,
	/*
	 * Start when all earlier atomics and bulk transfers to the peer have ended, and hold
	 * back all later atomics and messages until this one has.
	 */
	RGNI_ATOMIC_FENCE = 2,
	/* No callback on success. A failure always has one. */
	RGNI_ATOMIC_QUIET = 4,
	/* As RGNI_FAIL_FAST. */
	RGNI_ATOMIC_FAIL_FAST = 8,
};

struct rgni_atomic {
	u32 peer;
	enum rgni_atomic_op op;
	enum rgni_atomic_type type;
	u32 flags;
	u32 offset;		/* in the peer's words, in bytes; a multiple of the type's size */
	u64 operand;
	u64 second;
};

struct rgni_atomic_result {
	/*
	 * 0, or a negative errno. Among those:
	 * -EOPNOTSUPP	our capabilities or the peer's forbid it; nothing was sent
	 * -ERANGE	the peer has no such word; nothing was sent
	 * -EAGAIN	the word changed before each of 128 tries
	 * -ECANCELED	the queue pair failed under it
	 */
	int error;
	bool unknown;		/* it failed, and yet may have taken effect */
	u64 value;		/* the old value, with RGNI_ATOMIC_FETCH */
};

/* Plain atomics count as writes, and fetching ones as reads. Nothing clears them. */
struct rgni_atomic_counters {
	u64 writes;		/* ours that succeeded */
	u64 reads;
	u64 errors;
	/*
	 * Those of peers. Each is counted after its effect, and before its end unless the
	 * session ends or times out in between. Then it may succeed and go uncounted.
	 */
	u64 remote_writes;
	u64 remote_reads;
};

/* Whether rgni_atomic() takes this operation on this type. Does not sleep. */
bool rgni_atomic_supported(enum rgni_atomic_op op, enum rgni_atomic_type type, bool fetch);

/**
 * rgni_atomic() - Post an atomic behind the peer's waiting messages. Connects if need be.
 * @cookie: comes back in the atomic() callback
 *
 * Return: 0, and the callback follows in bounded time, perhaps before the return. Or there is
 * no callback and nothing was sent: -EOPNOTSUPP for an unsupported operation; -EINVAL for a
 * misaligned one, or without an atomic() callback; -ENOSPC while 4096 of one thread's are
 * unfinished; -ENOMEM; -ESHUTDOWN.
 */
int rgni_atomic(struct rgni_iface *iface, const struct rgni_atomic *atomic, u64 cookie);

/**
 * rgni_atomic_words() - Find the interface's own words, which stay until rgni_close().
 * @count: set to their number
 *
 * Read them with READ_ONCE(), or with smp_load_acquire() if later reads rely on the value.
 * A store is safe only while no peer uses that word: otherwise post an atomic to this node's
 * own address.
 *
 * Return: the first, or NULL if there is none.
 */
u64 *rgni_atomic_words(struct rgni_iface *iface, u32 *count);

/* Return: 0 or -EINVAL. */
int rgni_atomic_counters(struct rgni_iface *iface, struct rgni_atomic_counters *counters);

#endif /* _RGNI_ATOMIC_H */
