// SPDX-License-Identifier: GPL-2.0
/*
 * Usage: hog GID_INDEX KIND...
 * As an ordinary user with no limit of locked memory, takes all objects of those kinds. Then it
 * says "full", and keeps them.
 */

#include <sys/resource.h>

#include "common.h"

static struct device device;
static struct ibv_qp *member;

static bool take(const char *kind, int count)
{
	/* A group's address needs no resolving. */
	union ibv_gid group = { .raw = { [10] = 0xff, 0xff, 239, 9, count >> 8, count } };
	struct ibv_ah_attr path = { .is_global = 1, .port_num = 1, .grh = { group, 0, device.gid_index } };
	struct ibv_qp_init_attr pair = { NULL, device.cq, device.cq, NULL, { 1, 1, 1, 1 }, IBV_QPT_UD };

	if (!strcmp(kind, "ah"))
		return ibv_create_ah(device.pd, &path);
	if (!strcmp(kind, "group"))
		return !(errno = ibv_attach_mcast(member, &group, 0));
	if (!strcmp(kind, "pd"))
		return ibv_alloc_pd(device.context);
	if (!strcmp(kind, "srq"))
		return ibv_create_srq(device.pd, &(struct ibv_srq_init_attr){ .attr = { 1, 1 } });
	CHECK(!strcmp(kind, "qp"));
	return ibv_create_qp(device.pd, &pair);
}

int main(int argc, char **argv)
{
	struct rlimit none = { RLIM_INFINITY, RLIM_INFINITY };

	CHECK(argc > 2);
	device = open_device(atoi(argv[1]));
	member = create_pair(&device, IBV_QPT_UD, NULL);
	CHECK(!setrlimit(RLIMIT_MEMLOCK, &none) && !setuid(NOBODY));
	for (char **kind = argv + 2; *kind; kind++) {
		int count = 0;

		while (take(*kind, count))
			count++;
		CHECK(errno == (strncmp(device.context->device->name, "rxe", 3) ? ENOMEM : EINVAL));
		printf("%s %d\n", *kind, count);
	}
	puts("full");
	fflush(stdout);
	pause();
}
