// SPDX-License-Identifier: GPL-2.0
/* Inline functions and macros, as functions that Rust can call. */

#include <linux/if_arp.h>
#include <linux/inetdevice.h>
#include <linux/mutex.h>
#include <linux/netdevice.h>
#include <linux/scatterlist.h>
#include <rdma/ib_addr.h>
#include <rdma/ib_cache.h>
#include <rdma/ib_mad.h>
#include <rdma/ib_sa.h>
#include <rdma/ib_verbs.h>
#include <rdma/rdma_cm.h>
#include <rgni.h>

static DEFINE_MUTEX(registration_mutex);

void rgni_registration_lock(void)
{
	mutex_lock(&registration_mutex);
}

void rgni_registration_unlock(void)
{
	mutex_unlock(&registration_mutex);
}

struct net_device *rgni_dev_get_by_index(int ifindex)
{
	return dev_get_by_index(&init_net, ifindex);
}

void rgni_dev_put(struct net_device *dev)
{
	dev_put(dev);
}

bool rgni_netif_running(const struct net_device *dev)
{
	return netif_running(dev);
}

bool rgni_netif_carrier_ok(const struct net_device *dev)
{
	return netif_carrier_ok(dev);
}

enum ib_mtu rgni_iboe_get_mtu(const struct net_device *dev)
{
	return iboe_get_mtu(READ_ONCE(dev->mtu));
}

__be32 rgni_inet_confirm_addr(struct net_device *dev, __be32 address)
{
	struct in_device *in_dev;

	guard(rcu)();
	in_dev = __in_dev_get_rcu(dev);
	return in_dev ? inet_confirm_addr(dev_net(dev), in_dev, 0, address, RT_SCOPE_HOST) : 0;
}

struct net_device *rgni_ip_dev_find(__be32 address)
{
	return ip_dev_find(&init_net, address);
}

int rgni_netdev_ifindex(const struct net_device *dev)
{
	return dev->ifindex;
}

/* IPoIB has its partition in its broadcast address. Ethernet has only the default one. */
u16 rgni_netdev_pkey(const struct net_device *dev)
{
	if (dev->type != ARPHRD_INFINIBAND)
		return IB_DEFAULT_PKEY_FULL;
	return dev->broadcast[8] << 8 | dev->broadcast[9];
}

/* The lowest index above `after` of an Ethernet or IPoIB interface with the address, or 0. */
int rgni_next_ifindex_with(__be32 address, int after)
{
	struct net_device *dev;
	int next = 0;

	guard(rcu)();
	for_each_netdev_rcu(&init_net, dev)
		if (dev->ifindex > after && (!next || dev->ifindex < next) &&
		    (dev->type == ARPHRD_ETHER || dev->type == ARPHRD_INFINIBAND) &&
		    rgni_inet_confirm_addr(dev, address) == address)
			next = dev->ifindex;
	return next;
}

static int take_node(struct net_device *dev, struct netdev_nested_priv *priv)
{
	int *node = priv->data;

	*node = dev_to_node(&dev->dev);
	return *node != NUMA_NO_NODE;
}

/* That of the port's interface, or of the first under it that has one. */
int rgni_ib_port_netdev_to_node(struct ib_device *device, u32 port)
{
	struct net_device *dev = ib_device_get_netdev(device, port);
	int node = NUMA_NO_NODE;
	struct netdev_nested_priv priv = { .data = &node };

	guard(rcu)();
	if (dev && !take_node(dev, &priv))
		netdev_walk_all_lower_dev_rcu(dev, take_node, &priv);
	dev_put(dev);
	return node;
}

/* Zero for an interface of another namespace, where any user may be able to cause events. */
static int initial_ifindex(const struct net_device *dev)
{
	return net_eq(dev_net(dev), &init_net) ? dev->ifindex : 0;
}

int rgni_netdev_notifier_ifindex(const void *info)
{
	return initial_ifindex(netdev_notifier_info_to_dev(info));
}

int rgni_inetaddr_notifier_ifindex(const void *info)
{
	const struct in_ifaddr *address = info;

	return initial_ifindex(address->ifa_dev->dev);
}

int rgni_ibdev_to_node(struct ib_device *device)
{
	return ibdev_to_node(device);
}

unsigned int rgni_online_cpu_count(void)
{
	return num_online_cpus();
}

unsigned int rgni_ibdev_nth_cpu(struct ib_device *device, unsigned int index)
{
	return cpumask_local_spread(index, ibdev_to_node(device));
}

enum rdma_driver_id rgni_ib_driver_id(const struct ib_device *device)
{
	return device->ops.driver_id;
}

bool rgni_rdma_protocol_roce(const struct ib_device *device, u32 port)
{
	return rdma_protocol_roce(device, port);
}

bool rgni_rdma_protocol_iwarp(const struct ib_device *device, u32 port)
{
	return rdma_protocol_iwarp(device, port);
}

bool rgni_rdma_cap_ib_cm(const struct ib_device *device, u32 port)
{
	return rdma_cap_ib_cm(device, port);
}

bool rgni_ib_uses_virt_dma(struct ib_device *device)
{
	return ib_uses_virt_dma(device);
}

struct ib_pd *rgni_ib_alloc_pd(struct ib_device *device)
{
	return __ib_alloc_pd(device, 0, THIS_MODULE->name);
}

void rgni_ib_dealloc_pd(struct ib_pd *pd)
{
	ib_dealloc_pd(pd);
}

struct ib_cq *rgni_ib_create_cq(struct ib_device *device, ib_comp_handler comp_handler,
				void (*event_handler)(struct ib_event *, void *), void *context,
				const struct ib_cq_init_attr *attr)
{
	return __ib_create_cq(device, comp_handler, event_handler, context, attr,
			      THIS_MODULE->name);
}

void rgni_ib_destroy_cq(struct ib_cq *cq)
{
	ib_destroy_cq(cq);
}

int rgni_ib_poll_cq(struct ib_cq *cq, int entries, struct ib_wc *wc)
{
	return ib_poll_cq(cq, entries, wc);
}

int rgni_ib_req_notify_cq(struct ib_cq *cq, enum ib_cq_notify_flags flags)
{
	return ib_req_notify_cq(cq, flags);
}

struct ib_srq *rgni_ib_create_srq(struct ib_pd *pd, struct ib_srq_init_attr *attr)
{
	return ib_create_srq(pd, attr);
}

void rgni_ib_destroy_srq(struct ib_srq *srq)
{
	ib_destroy_srq(srq);
}

int rgni_ib_post_srq_recv(struct ib_srq *srq, const struct ib_recv_wr *wr)
{
	return ib_post_srq_recv(srq, wr, NULL);
}

struct ib_qp *rgni_ib_create_qp(struct ib_pd *pd, struct ib_qp_init_attr *attr)
{
	return ib_create_qp_kernel(pd, attr, THIS_MODULE->name);
}

int rgni_ib_destroy_qp(struct ib_qp *qp)
{
	return ib_destroy_qp(qp);
}

int rgni_ib_post_send(struct ib_qp *qp, const struct ib_send_wr *wr)
{
	return ib_post_send(qp, wr, NULL);
}

int rgni_ib_post_recv(struct ib_qp *qp, const struct ib_recv_wr *wr)
{
	return ib_post_recv(qp, wr, NULL);
}

struct ib_mad_send_buf *rgni_ib_create_send_mad(struct ib_mad_agent *agent, u16 pkey_index,
						int header_len, int data_len)
{
	return ib_create_send_mad(agent, 1, pkey_index, 0, header_len, data_len,
				  GFP_KERNEL | __GFP_NOWARN, IB_MGMT_BASE_VERSION);
}

int rgni_ib_dereg_mr(struct ib_mr *mr)
{
	return ib_dereg_mr(mr);
}

void rgni_ib_update_fast_reg_key(struct ib_mr *mr, u8 tag)
{
	ib_update_fast_reg_key(mr, tag);
}

void rgni_rdma_destroy_ah(struct ib_ah *ah)
{
	rdma_destroy_ah(ah, RDMA_DESTROY_AH_SLEEPABLE);
}

int rgni_ib_dma_map_single(struct ib_device *device, void *bytes, size_t len,
			   enum dma_data_direction direction, u64 *address)
{
	*address = ib_dma_map_single(device, bytes, len, direction);
	return ib_dma_mapping_error(device, *address);
}

/* The CPU has the bytes already, and a bounce buffer must not be copied over them. */
void rgni_ib_dma_unmap_single_synced(struct ib_device *device, u64 address, size_t len,
				     enum dma_data_direction direction)
{
	if (!ib_uses_virt_dma(device))
		dma_unmap_single_attrs(device->dma_device, address, len, direction,
				       DMA_ATTR_SKIP_CPU_SYNC);
}

void rgni_ib_dma_sync_single_for_cpu(struct ib_device *device, u64 address, size_t len,
				     enum dma_data_direction direction)
{
	ib_dma_sync_single_for_cpu(device, address, len, direction);
}

void rgni_ib_dma_sync_single_for_device(struct ib_device *device, u64 address, size_t len,
					enum dma_data_direction direction)
{
	ib_dma_sync_single_for_device(device, address, len, direction);
}

/* With dma_ops, a struct rgni_dma_ops, it is those that map the list. */
int rgni_ib_dma_map_sg(struct ib_device *device, struct scatterlist *sg, int entries,
		       enum dma_data_direction direction, const void *dma_ops)
{
	const struct rgni_dma_ops *ops = dma_ops;

	if (ops)
		return ops->map(device->dma_device, sg, entries, direction);
	return ib_dma_map_sg(device, sg, entries, direction);
}

void rgni_ib_dma_unmap_sg(struct ib_device *device, struct scatterlist *sg, int entries,
			  enum dma_data_direction direction, const void *dma_ops)
{
	const struct rgni_dma_ops *ops = dma_ops;

	if (ops)
		ops->unmap(device->dma_device, sg, entries, direction);
	else
		ib_dma_unmap_sg(device, sg, entries, direction);
}

/* As for a single mapping. */
void rgni_ib_dma_unmap_sg_synced(struct ib_device *device, struct scatterlist *sg, int entries,
				 enum dma_data_direction direction)
{
	ib_dma_unmap_sg_attrs(device, sg, entries, direction, DMA_ATTR_SKIP_CPU_SYNC);
}

bool rgni_ib_dma_need_sync(struct ib_device *device, dma_addr_t address)
{
	return !ib_uses_virt_dma(device) && dma_need_sync(device->dma_device, address);
}

unsigned int rgni_ib_dma_max_seg_size(struct ib_device *device)
{
	return ib_dma_max_seg_size(device);
}

void rgni_sg_mark_end(struct scatterlist *sg)
{
	sg_mark_end(sg);
}

void rgni_ib_addr_set_pkey(struct rdma_cm_id *id, u16 pkey)
{
	ib_addr_set_pkey(&id->route.addr.dev_addr, pkey);
}

struct rdma_cm_id *rgni_rdma_create_id(rdma_cm_event_handler handler, void *context)
{
	return __rdma_create_kernel_id(&init_net, handler, context, RDMA_PS_TCP, IB_QPT_RC,
				       THIS_MODULE->name);
}
