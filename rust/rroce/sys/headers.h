/* SPDX-License-Identifier: GPL-2.0 */
/* What the helpers include. */

#ifndef RGNI_PROVIDER_HEADERS_H
#define RGNI_PROVIDER_HEADERS_H

#include "kernels.h"

#include <linux/crc32.h>
#include <linux/if_arp.h>
#include <linux/if_vlan.h>
#include <linux/inetdevice.h>
#include <linux/module.h>
#include <linux/netfilter_ipv4.h>
#include <linux/unaligned.h>
#include <linux/vmalloc.h>
#include <net/addrconf.h>
#include <net/gro.h>
#include <net/ip.h>
#include <net/ip6_checksum.h>
#include <net/ip6_route.h>
#include <net/ipv6.h>
#include <net/route.h>
#include <net/udp_tunnel.h>
#include <net/xfrm.h>
#include <rdma/ib_cache.h>
#include <rdma/ib_mad.h>
#include <rdma/ib_umem.h>
#include <rdma/ib_verbs.h>
#include <rdma/rdma_netlink.h>
#include <rdma/uverbs_ioctl.h>

#endif
