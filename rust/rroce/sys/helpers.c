// SPDX-License-Identifier: GPL-2.0
/* Inline functions and macros, as functions that Rust can call. */

#include "kernels.h"

#include <linux/crc32.h>
#include <linux/if_arp.h>
#include <linux/if_vlan.h>
#include <linux/module.h>
#include <linux/netfilter_ipv4.h>
#include <linux/unaligned.h>
#include <linux/vmalloc.h>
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

#ifdef __BINDGEN__
const size_t RGNI_SIZEOF_IB_DEVICE = sizeof(struct ib_device);
const u32 RGNI_PORT_ROCE_V2 = RDMA_CORE_PORT_IBA_ROCE_UDP_ENCAP;
const size_t RGNI_SKB_TAIL = SKB_DATA_ALIGN(sizeof(struct skb_shared_info));
const size_t RGNI_SKB_ALIGN = SMP_CACHE_BYTES;
const size_t RGNI_SKB_FRAGS = MAX_SKB_FRAGS;
#endif

/* Unlike memcpy(), the compiler cannot turn this into later reads of the source. */
void rgni_copy(void *to, const void *from, size_t len)
{
	memcpy(to, from, len);
}

/* Programs poll a message's last bytes, and memcpy() may store in any order. */
void rgni_copy_in_order(void *to, const void *from, size_t len)
{
	size_t done = len - min(len, sizeof(long));

	memcpy(to, from, done);
	while (done < len) {
		void *at = to + done;

		if (len - done >= sizeof(long) && IS_ALIGNED((uintptr_t)at, sizeof(long))) {
			smp_store_release((long *)at, get_unaligned((long *)(from + done)));
			done += sizeof(long);
		} else if (len - done >= sizeof(u32) && IS_ALIGNED((uintptr_t)at, sizeof(u32))) {
			smp_store_release((u32 *)at, get_unaligned((u32 *)(from + done)));
			done += sizeof(u32);
		} else {
			smp_store_release((u8 *)at, *(u8 *)(from + done));
			done++;
		}
	}
}

int rgni_account_locked_vm(struct mm_struct *mm, unsigned long pages, bool add, unsigned long floor)
{
	bool exempt;
	int error;

	mmap_write_lock(mm);
	exempt = !add || mm->locked_vm + pages <= floor || capable(CAP_IPC_LOCK);
	error = __account_locked_vm(mm, pages, add, current, exempt);
	mmap_write_unlock(mm);
	return error;
}

int rgni_page_count(struct page *page)
{
	return page_count(page);
}

void *rgni_vzalloc_accounted(size_t size)
{
	return __vmalloc(size, GFP_KERNEL_ACCOUNT | __GFP_ZERO | __GFP_NOWARN);
}

unsigned long rgni_vma_start(const struct vm_area_struct *vma)
{
	return vma->vm_start;
}

unsigned long rgni_vma_pages(const struct vm_area_struct *vma)
{
	return vma_pages(vma);
}

unsigned long rgni_vma_pgoff(const struct vm_area_struct *vma)
{
	return vma->vm_pgoff;
}

void rgni_vma_fix_size(struct vm_area_struct *vma)
{
	vm_flags_set(vma, VM_DONTEXPAND | VM_DONTDUMP);
}

/* Turning softirqs on runs them, which would turn on the interrupts that the caller has off. */
bool rgni_spin_lock_bh(spinlock_t *lock)
{
	bool bh = !irqs_disabled();

	if (bh)
		spin_lock_bh(lock);
	else
		spin_lock(lock);
	return bh;
}

void rgni_spin_unlock_bh(spinlock_t *lock, bool bh)
{
	if (bh)
		spin_unlock_bh(lock);
	else
		spin_unlock(lock);
}

bool rgni_irqs_disabled(void)
{
	return irqs_disabled();
}

bool rgni_in_softirq(void)
{
	return in_softirq();
}

bool rgni_in_hardirq(void)
{
	return in_hardirq();
}

void rgni_init_work(struct work_struct *work, work_func_t func)
{
	INIT_WORK(work, func);
}

void rgni_queue_bh_work(struct work_struct *work)
{
	queue_work(system_bh_wq, work);
}

void rgni_hrtimer_start(struct hrtimer *timer, ktime_t at, u64 slack)
{
	hrtimer_start_range_ns(timer, at, slack, HRTIMER_MODE_ABS);
}

void rgni_xa_init(struct xarray *xa)
{
	xa_init_flags(xa, XA_FLAGS_ALLOC | XA_FLAGS_LOCK_IRQ);
}

unsigned long rgni_xa_lock_irqsave(struct xarray *xa)
{
	unsigned long flags;

	xa_lock_irqsave(xa, flags);
	return flags;
}

void rgni_xa_unlock_irqrestore(struct xarray *xa, unsigned long flags)
{
	xa_unlock_irqrestore(xa, flags);
}

struct module *rgni_this_module(void)
{
	return THIS_MODULE;
}

const char *rgni_module_name(const struct module *module)
{
	return module->name;
}

struct kset *rgni_module_kset(const struct module *module)
{
	return module->mkobj.kobj.kset;
}

int rgni_notifier_from_errno(int error)
{
	return notifier_from_errno(error);
}

/* Network devices. */

struct net_device *rgni_notified_netdev(void *info)
{
	return netdev_notifier_info_to_dev(info);
}

/* An ib_core that follows the network device's state does this itself. */
void rgni_ib_report_port_state(struct net_device *port)
{
#ifdef RGNI_LACKS_PORT_EVENTS
	struct ib_event event = { .element.port_num = 1 };

	event.device = ib_device_get_by_netdev(port, RDMA_DRIVER_RXE);
	if (!event.device)
		return;
	event.event = ib_get_curr_port_state(port) == IB_PORT_ACTIVE ? IB_EVENT_PORT_ACTIVE :
								       IB_EVENT_PORT_ERR;
	ib_dispatch_event(&event);
	ib_device_put(event.device);
#endif
}

struct net *rgni_dev_net(const struct net_device *dev)
{
	return dev_net(dev);
}

const char *rgni_dev_name(const struct net_device *dev)
{
	return dev->name;
}

int rgni_dev_index(const struct net_device *dev)
{
	return dev->ifindex;
}

unsigned int rgni_dev_type(const struct net_device *dev)
{
	return dev->type;
}

unsigned int rgni_dev_mtu(const struct net_device *dev)
{
	return READ_ONCE(dev->mtu);
}

void rgni_dev_mac(const struct net_device *dev, u8 *mac)
{
	memcpy(mac, dev->dev_addr, ETH_ALEN);
}

enum ib_port_state rgni_dev_port_state(struct net_device *dev)
{
	return ib_get_curr_port_state(dev);
}

bool rgni_dev_is_bond(const struct net_device *dev)
{
	return netif_is_bond_master(dev);
}

bool rgni_dev_is_vlan(const struct net_device *dev)
{
	return is_vlan_dev(dev);
}

struct net_device *rgni_vlan_real_dev(const struct net_device *dev)
{
	return vlan_dev_real_dev(dev);
}

u16 rgni_vlan_id(const struct net_device *dev)
{
	return vlan_dev_vlan_id(dev);
}

void rgni_dev_put(struct net_device *dev)
{
	dev_put(dev);
}

/* Packets and sockets. */

struct sk_buff *rgni_alloc_skb(unsigned int size)
{
	return alloc_skb(size, GFP_ATOMIC | __GFP_NOWARN);
}

void rgni_consume_skb(struct sk_buff *skb)
{
	if (irqs_disabled() || in_hardirq())
		dev_consume_skb_irq(skb);
	else
		consume_skb(skb);
}

struct page *rgni_alloc_frag_pages(unsigned int order)
{
	return alloc_pages(GFP_ATOMIC | __GFP_COMP | __GFP_NOWARN, order);
}

struct page *rgni_try_alloc_frag_pages(unsigned int order)
{
	return alloc_pages(GFP_NOWAIT | __GFP_COMP | __GFP_NOWARN | __GFP_NOMEMALLOC, order);
}

void *rgni_page_address(struct page *page)
{
	return page_address(page);
}

void rgni_get_page(struct page *page)
{
	get_page(page);
}

void rgni_put_page(struct page *page)
{
	put_page(page);
}

u8 *rgni_skb_put_packet(struct sk_buff *skb, unsigned int headroom, unsigned int len,
			int transport_offset)
{
	skb_reserve(skb, headroom);
	skb_reset_network_header(skb);
	skb_set_transport_header(skb, transport_offset);
	return __skb_put(skb, len);
}

/* Takes the caller's reference to the page. */
void rgni_skb_add_frag(struct sk_buff *skb, struct page *page, int offset, int len)
{
	int index = skb_shinfo(skb)->nr_frags;

	if (skb_can_coalesce(skb, index, page, offset)) {
		skb_coalesce_rx_frag(skb, index - 1, len, len);
		put_page(page);
	} else {
		skb_add_rx_frag(skb, index, page, offset, len, len);
	}
}

struct rgni_skb_layout {
	u8 *data;
	struct sk_buff *list, *next;
	unsigned int len, head_len;
	int network_offset;
	u8 fragments;
	bool is_list, shares_fragments, unreadable;
};

struct rgni_skb_layout rgni_skb_layout(const struct sk_buff *skb)
{
	return (struct rgni_skb_layout){
		.data = skb->data,
		.list = skb_shinfo(skb)->frag_list,
		.next = skb->next,
		.len = skb->len,
		.head_len = skb_headlen(skb),
		.network_offset = skb_network_offset(skb),
		.fragments = skb_shinfo(skb)->nr_frags,
		.is_list = skb_is_gso(skb) && skb_shinfo(skb)->gso_type & SKB_GSO_FRAGLIST,
		.shares_fragments = skb_has_shared_frag(skb),
		.unreadable = !skb_frags_readable(skb),
	};
}

/* GRO has put the length of the whole list in its first packet, which starts at its UDP header. */
int rgni_skb_restore_first(struct sk_buff *skb)
{
	unsigned int len = skb_pagelen(skb);
	int error;

	if (len != sizeof(struct udphdr) + skb_shinfo(skb)->gso_size)
		return -EINVAL;
	error = skb_unclone(skb, GFP_ATOMIC);
	if (error)
		return error;
	udp_hdr(skb)->len = htons(len);
	if (ip_hdr(skb)->version == 4) {
		ip_hdr(skb)->tot_len = htons(len + skb_network_header_len(skb));
		ip_send_check(ip_hdr(skb));
	} else {
		ipv6_hdr(skb)->payload_len = htons(len);
	}
	return 0;
}

/* Whether GRO has checked a packet that it shows to a tunnel, and its headers are linear now. */
bool rgni_gro_prepare(struct sk_buff *skb)
{
	return !NAPI_GRO_CB(skb)->flush && !secpath_exists(skb) && !skb->encapsulation &&
	       !skb_is_gso(skb) && !skb_cloned(skb) && skb_gro_len(skb) &&
	       pskb_may_pull(skb, skb_gro_offset(skb));
}

struct rgni_gro_packet {
	u8 *ip;
	unsigned int headers, len, first_payload;
	u16 count;
	bool same_flow, unsummed;
};

struct rgni_gro_packet rgni_gro_packet(const struct sk_buff *skb)
{
	int offset = NAPI_GRO_CB(skb)->network_offset;

	return (struct rgni_gro_packet){
		.ip = skb->data + offset,
		.headers = skb_gro_offset(skb) - offset,
		.len = skb->len,
		.first_payload = skb_shinfo(skb)->gso_size ?: skb_gro_len(skb),
		.count = NAPI_GRO_CB(skb)->count,
		.same_flow = NAPI_GRO_CB(skb)->same_flow,
		.unsummed = skb->ip_summed == CHECKSUM_PARTIAL,
	};
}

/* UDP takes packets with and without a checksum for two flows, which could overtake each other. */
struct sk_buff *rgni_gro_held(struct list_head *head, struct sk_buff *skb)
{
	unsigned int end = skb_gro_offset(skb);
	const struct udphdr *udp = skb_gro_header(skb, end, end - sizeof(*udp));
	struct sk_buff *held, *alike = NULL;

	list_for_each_entry(held, head, list) {
		if (NAPI_GRO_CB(held)->same_flow)
			return held;
		if (udp && NAPI_GRO_CB(held)->proto == IPPROTO_UDP &&
		    !udp_hdr(held)->check != !udp->check &&
		    udp_hdr(held)->source == udp->source && udp_hdr(held)->dest == udp->dest)
			alike = held;
	}
	return alike;
}

void rgni_gro_flush(struct sk_buff *skb)
{
	NAPI_GRO_CB(skb)->flush = 1;
}

/*
 * Makes it a list as rx-gro-list does, which the stack can split again. The tunnel's bit has UDP
 * give it to our hook whole.
 */
void rgni_gro_append(struct sk_buff *held, struct sk_buff *skb)
{
	struct napi_gro_cb *state = NAPI_GRO_CB(held);

	if (state->last == held) {
		skb_shinfo(held)->frag_list = skb;
		skb_shinfo(held)->gso_type |= SKB_GSO_UDP_TUNNEL;
		state->is_flist = 1;
		state->encap_mark = 0;
		if (held->ip_summed == CHECKSUM_COMPLETE)
			held->ip_summed = CHECKSUM_NONE;
	} else {
		state->last->next = skb;
	}
	state->last = skb;
	state->count++;
	/* Any socket's charge goes to the list with the size. */
	skb->destructor = NULL;
	skb->sk = NULL;
	skb_set_network_header(skb, NAPI_GRO_CB(skb)->network_offset);
	__skb_pull(skb, skb_gro_offset(skb));
	held->len += skb->len;
	held->data_len += skb->len;
	held->truesize += skb->truesize;
	NAPI_GRO_CB(skb)->same_flow = 1;
}

void *rgni_skb_fragment(const struct sk_buff *skb, unsigned int index, unsigned int *size)
{
	*size = skb_frag_size(&skb_shinfo(skb)->frags[index]);
	return skb_frag_address(&skb_shinfo(skb)->frags[index]);
}

/* For a packet from this host, that is the device which has its destination address. */
struct net_device *rgni_skb_arrival_dev(const struct sk_buff *skb)
{
	if (!(skb->dev->flags & IFF_LOOPBACK))
		return skb->dev;
	return dev_get_by_index_rcu(dev_net(skb->dev),
				    ip_hdr(skb)->version == 4 ? inet_iif(skb) : IP6CB(skb)->iif);
}

int rgni_skb_linearize_cow(struct sk_buff *skb)
{
	return skb_linearize_cow(skb);
}

void rgni_skb_set_sender_cpu(struct sk_buff *skb, unsigned int cpu)
{
#ifdef CONFIG_XPS
	skb->sender_cpu = cpu + 1;
#endif
}

struct sk_buff **rgni_skb_next(struct sk_buff *skb)
{
	return &skb->next;
}

struct sk_buff **rgni_skb_frag_list(struct sk_buff *skb)
{
	return &skb_shinfo(skb)->frag_list;
}

void rgni_skb_account_fragment(struct sk_buff *skb, struct sk_buff *fragment, unsigned int headers)
{
	__skb_pull(fragment, headers);
	skb->len += fragment->len;
	skb->data_len += fragment->len;
	skb->truesize += fragment->truesize;
}

void rgni_skb_set_udp_list(struct sk_buff *skb, u16 first_payload, u16 count)
{
	skb_shinfo(skb)->gso_type = SKB_GSO_UDP_L4 | SKB_GSO_FRAGLIST;
	skb_shinfo(skb)->gso_size = first_payload;
	skb_shinfo(skb)->gso_segs = count;
	udp_hdr(skb)->len = htons(skb->len - skb_transport_offset(skb));
}

void rgni_skb_set_udp_segments(struct sk_buff *skb, u16 payload, u16 count)
{
	unsigned int len = skb->len - skb_transport_offset(skb);
	struct udphdr *udp = udp_hdr(skb);

	skb_shinfo(skb)->gso_type = SKB_GSO_UDP_L4;
	skb_shinfo(skb)->gso_size = payload;
	skb_shinfo(skb)->gso_segs = count;
	skb->ip_summed = CHECKSUM_PARTIAL;
	skb->csum_start = skb_transport_header(skb) - skb->head;
	skb->csum_offset = offsetof(struct udphdr, check);
	udp->len = htons(len);
	if (IS_ENABLED(CONFIG_IPV6) && ip_hdr(skb)->version == 6)
		udp->check = ~udp_v6_check(len, &ipv6_hdr(skb)->saddr, &ipv6_hdr(skb)->daddr, 0);
	else
		udp->check = ~udp_v4_check(len, ip_hdr(skb)->saddr, ip_hdr(skb)->daddr, 0);
}

struct sock *rgni_sock_hold(struct socket *socket)
{
	sock_hold(socket->sk);
	return socket->sk;
}

void rgni_sock_put(struct sock *sk)
{
	sock_put(sk);
}

int rgni_sk_wmem_alloc(const struct sock *sk)
{
	return sk_wmem_alloc_get(sk);
}

int rgni_ip_local_out(struct sk_buff *skb, struct dst_entry *dst, bool ipv6, bool may_fragment)
{
	skb_dst_set(skb, dst_clone(dst));
	skb->ignore_df = may_fragment;
	if (IS_ENABLED(CONFIG_IPV6) && ipv6)
		return ip6_local_out(&init_net, skb->sk, skb);
	return ip_local_out(&init_net, skb->sk, skb);
}

int rgni_udp_sock_create(struct net *net, struct udp_port_cfg *config, struct socket **socket)
{
	return udp_sock_create(net, config, socket);
}

void rgni_setup_udp_tunnel(struct net *net, struct socket *socket, struct udp_tunnel_sock_cfg *config)
{
	setup_udp_tunnel_sock(net, tunnel_of(socket), config);
	udp_allow_gso(socket->sk);
}

void rgni_release_udp_tunnel(struct socket *socket)
{
	udp_tunnel_sock_release(tunnel_of(socket));
}

struct ib_umem *rgni_umem_get(struct ib_device *device, unsigned long start, size_t size, int access)
{
	return ib_umem_get_va(device, start, size, access);
}

int rgni_setsockopt(struct socket *socket, int level, int name, void *value, unsigned int len)
{
	return socket->ops->setsockopt(socket, level, name, KERNEL_SOCKPTR(value), len);
}

/* Routes. */

struct dst_entry *rgni_route4(int oif, u32 from, u32 to, u16 sport, u16 dport, u8 tos)
{
	struct flowi4 flow = {};
	struct rtable *route;

	flowi4_init_output(&flow, oif, 0, tos, RT_SCOPE_UNIVERSE, IPPROTO_UDP, 0, htonl(to),
			   htonl(from), htons(dport), htons(sport), GLOBAL_ROOT_UID);
	route = ip_route_output_key(&init_net, &flow);
	return IS_ERR(route) ? ERR_CAST(route) : &route->dst;
}

struct dst_entry *rgni_route6(int oif, const u8 *from, const u8 *to, u16 sport, u16 dport, u32 info)
{
	struct flowi6 flow = {
		.flowi6_oif = oif,
		.flowi6_proto = IPPROTO_UDP,
		.flowlabel = htonl(info),
		.fl6_sport = htons(sport),
		.fl6_dport = htons(dport),
	};
	struct dst_entry *dst;
	int error;

	if (!IS_ENABLED(CONFIG_IPV6) || !ipv6_mod_enabled())
		return ERR_PTR(-EAFNOSUPPORT);
	memcpy(&flow.saddr, from, sizeof(flow.saddr));
	memcpy(&flow.daddr, to, sizeof(flow.daddr));
	/* Without the flag or a bound socket, the interface only breaks ties. */
	dst = ip6_route_output_flags(&init_net, NULL, &flow, RT6_LOOKUP_F_IFACE);
	error = dst->error;
	if (error) {
		dst_release(dst);
		return ERR_PTR(error);
	}
	return xfrm_lookup_route(&init_net, dst, flowi6_to_flowi(&flow), NULL, 0);
}

struct rgni_dst_traits {
	unsigned int mtu;
	/* Only an Ethernet header is added on the way. */
	bool plain;
	/* The device segments UDP, from scattered pages. */
	bool segments;
	bool discards, awaits_keys, transforms, tunnels;
};

struct rgni_dst_traits rgni_dst_traits(struct dst_entry *dst)
{
	struct rgni_dst_traits traits = {
		.mtu = dst_mtu(dst),
		.discards = dst->error || dst->output == dst_discard_out,
		.awaits_keys = dst->flags & DST_XFRM_QUEUE,
		.transforms = dst_xfrm(dst),
		.tunnels = dst->flags & DST_XFRM_TUNNEL,
	};
	const netdev_features_t uso = NETIF_F_GSO_UDP_L4 | NETIF_F_SG;
	const struct net_device *dev;
	unsigned int type;

	rcu_read_lock();
	dev = READ_ONCE(dst->dev);
	type = dev->type;
	traits.segments = (dev->features & uso) == uso && dev->features & NETIF_F_CSUM_MASK;
	rcu_read_unlock();
	traits.plain = (type == ARPHRD_ETHER || type == ARPHRD_LOOPBACK) && !dst->lwtstate &&
		       !traits.transforms && !traits.awaits_keys;
	return traits;
}

bool rgni_dst_has_neighbour(struct dst_entry *dst, const void *address)
{
	struct neighbour *neighbour;
	bool valid;

	rcu_read_lock();
	neighbour = dst_neigh_lookup(dst, address);
	rcu_read_unlock();
	if (!neighbour)
		return false;
	valid = READ_ONCE(neighbour->nud_state) & NUD_VALID;
	neigh_release(neighbour);
	return valid;
}

/* The hooks of security modules do not count. They are always there, and judge whole flows. */
bool rgni_has_firewall(bool ipv6, bool input_too)
{
	bool found = false;
#ifdef CONFIG_NETFILTER
	struct nf_hook_entries __rcu **hooks = ipv6 ? init_net.nf.hooks_ipv6 : init_net.nf.hooks_ipv4;

	rcu_read_lock();
	for (int at = input_too ? 0 : NF_INET_LOCAL_OUT; at <= NF_INET_POST_ROUTING; at++) {
		const struct nf_hook_entries *entries = rcu_dereference(hooks[at]);

		for (int index = 0; entries && index < entries->num_hook_entries; index++) {
			const struct nf_hook_ops *ops = READ_ONCE(nf_hook_entries_get_hook_ops(entries)[index]);

			found |= ops->hook_ops_type != NF_HOOK_OP_UNDEFINED ||
				 (ops->priority != NF_IP_PRI_SELINUX_FIRST &&
				  ops->priority != NF_IP_PRI_SELINUX_LAST);
		}
	}
	rcu_read_unlock();
#endif
	return found;
}

bool rgni_has_xfrm_policy(void)
{
#ifdef CONFIG_XFRM
	return READ_ONCE(init_net.xfrm.policy_count[XFRM_POLICY_IN]) ||
	       READ_ONCE(init_net.xfrm.policy_count[XFRM_POLICY_OUT]);
#else
	return false;
#endif
}

/* The RDMA core. */

struct ib_device *rgni_ib_alloc_device(size_t size)
{
	return _ib_alloc_device(size, &init_net);
}

struct device *rgni_ib_device_dev(struct ib_device *device)
{
	return &device->dev;
}

void rgni_ib_mark_name_assigned_by_user(struct ib_device *device)
{
	ib_mark_name_assigned_by_user(device);
}

struct ib_udata *rgni_driver_udata(struct uverbs_attr_bundle *attrs)
{
	return &attrs->driver_udata;
}

struct ib_ucontext *rgni_udata_context(struct ib_udata *udata)
{
	return rdma_udata_to_uverbs_attr_bundle(udata)->context;
}

struct scatterlist *rgni_sg_next(struct scatterlist *sg)
{
	return sg_next(sg);
}

void *rgni_sg_virt(struct scatterlist *sg)
{
	return sg_virt(sg);
}

unsigned int rgni_possible_cpus(void)
{
	return num_possible_cpus();
}
