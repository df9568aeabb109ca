/* SPDX-License-Identifier: GPL-2.0 */
/* The node's RDMA ports, and the health of an interface. Include <rgni.h>. */
#ifndef _RGNI_PORT_H
#define _RGNI_PORT_H

#include <linux/types.h>

#define RGNI_DEVICE_NAME	64
#define RGNI_MAX_PKEYS		16
#define RGNI_REASON		192

struct rgni_iface;

enum rgni_link_layer {
	RGNI_INFINIBAND,
	RGNI_ROCE,
	RGNI_IWARP,
};

enum rgni_atomicity {
	RGNI_ATOMICS_NONE,
	RGNI_ATOMICS_DEVICE,	/* atomic against the device's own */
	RGNI_ATOMICS_GLOBAL,	/* and against the CPUs' */
};

struct rgni_port {
	char device[RGNI_DEVICE_NAME];
	u32 index;		/* the RDMA core's number for the device */
	u32 port;
	enum rgni_link_layer link_layer;
	bool active;
	bool usable;		/* it has all that rgni_open() needs of a device */
	u32 rate_mbps;		/* 0 if unknown */
	u32 mtu;		/* bytes */
	u32 lid;		/* on InfiniBand */
	u8 gid[16];		/* the one that holds address, or else the first */
	u32 address;		/* the port's first IPv4 address on RoCE, or 0 */
	u16 pkeys[RGNI_MAX_PKEYS];	/* the first valid ones, then zeroes */
	int numa_node;		/* or -1 */
	u32 max_qp;
	u32 max_qp_wr;
	u32 max_cqe;
	u32 max_mr;
	u32 max_sge;
	enum rgni_atomicity atomics;
};

/* Return: 0; -ENOENT if index is past the last port; -EINVAL; or the device's error. */
int rgni_port_at(u32 index, struct rgni_port *port);

/**
 * rgni_wait_ports() - Wait until a device, a port or a network interface may have changed.
 * @generation: what the last call left there; start with 0, for which there is no wait
 * @deadline_ns: as for rgni_channel_receive()
 *
 * Return: 0, -ETIMEDOUT, -EINTR or -EINVAL.
 */
int rgni_wait_ports(u64 *generation, u64 deadline_ns);

enum rgni_ailment {
	RGNI_AILS_QUIESCED = 1,
	RGNI_AILS_RESETTING = 2,
	RGNI_AILS_LINK_DOWN = 4,
	RGNI_AILS_FAILED = 8,		/* the verbs objects cannot be made; rgni keeps trying */
	RGNI_AILS_NO_DEVICE = 16,
	RGNI_AILS_CLOSING = 32,
};

struct rgni_health {
	u32 ailments;		/* 0 if all is well */
	u32 events;		/* bit n: event n of enum rgni_event has come since the last call */
	char reason[RGNI_REASON];	/* of the gravest ailment; empty if there is none */
};

/* Return: 0 or -EINVAL. */
int rgni_health(struct rgni_iface *iface, struct rgni_health *health);

/**
 * rgni_reset_iface() - Like rgni_reset(), for this interface alone.
 *
 * Return: 0; -ENODEV or -EIO if it is left without verbs objects; -EDEADLK in a callback;
 * -EINVAL.
 */
int rgni_reset_iface(struct rgni_iface *iface);

#endif /* _RGNI_PORT_H */
