// SPDX-License-Identifier: GPL-2.0
/* Helpers for namespaces, network devices, sockets and routes. */

#include "headers.h"

/* Unlike the inode's number, the cookie is not given out again when a namespace has gone. */
u32 rgni_net_number(const struct net *net)
{
	return net->net_cookie;
}

struct net *rgni_maybe_get_net(struct net *net)
{
	return maybe_get_net(net);
}

void rgni_put_net(struct net *net)
{
	put_net(net);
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
	if (dev->addr_len >= ETH_ALEN)
		memcpy(mac, dev->dev_addr, ETH_ALEN);
}

enum ib_port_state rgni_dev_port_state(struct net_device *dev)
{
	return ib_get_curr_port_state(dev);
}

bool rgni_dev_is_running(const struct net_device *dev)
{
	return netif_running(dev);
}

bool rgni_dev_is_registered(const struct net_device *dev)
{
	return READ_ONCE(dev->reg_state) == NETREG_REGISTERED;
}

bool rgni_dev_is_vlan(const struct net_device *dev)
{
	return is_vlan_dev(dev);
}

/* The VLAN that the RDMA core sees in the device's GIDs, which may be that of a device under it. */
u16 rgni_dev_vlan(struct net_device *dev)
{
	struct ib_gid_attr gid = {};
	u16 vlan = U16_MAX;

	RCU_INIT_POINTER(gid.ndev, dev);
	rdma_read_gid_l2_fields(&gid, &vlan, NULL);
	return vlan;
}

void rgni_dev_put(struct net_device *dev)
{
	dev_put(dev);
}

/* Sockets. */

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

int rgni_ip_local_out(struct net *net, struct sk_buff *skb, struct dst_entry *dst, bool ipv6,
		      bool may_fragment)
{
	skb_dst_set(skb, dst_clone(dst));
	skb->ignore_df = may_fragment;
	if (IS_ENABLED(CONFIG_IPV6) && ipv6)
		return ip6_local_out(net, skb->sk, skb);
	return ip_local_out(net, skb->sk, skb);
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

int rgni_setsockopt(struct socket *socket, int level, int name, void *value, unsigned int len)
{
	return socket->ops->setsockopt(socket, level, name, KERNEL_SOCKPTR(value), len);
}

/* Routes. */

struct dst_entry *rgni_route4(struct net *net, int oif, u32 from, u32 to, u16 sport, u16 dport,
			      u8 tos)
{
	struct flowi4 flow = {};
	struct rtable *route;

	flowi4_init_output(&flow, oif, 0, tos, RT_SCOPE_UNIVERSE, IPPROTO_UDP, 0, htonl(to),
			   htonl(from), htons(dport), htons(sport), GLOBAL_ROOT_UID);
	route = ip_route_output_key(net, &flow);
	return IS_ERR(route) ? ERR_CAST(route) : &route->dst;
}

struct dst_entry *rgni_route6(struct net *net, int oif, const u8 *from, const u8 *to, u16 sport,
			      u16 dport, u32 info)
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
	dst = ip6_route_output_flags(net, NULL, &flow, RT6_LOOKUP_F_IFACE);
	error = dst->error;
	if (error) {
		dst_release(dst);
		return ERR_PTR(error);
	}
	return xfrm_lookup_route(net, dst, flowi6_to_flowi(&flow), NULL, 0);
}

struct rgni_dst_traits {
	unsigned int mtu;
	/* Only an Ethernet header is added on the way. */
	bool plain;
	/* The device segments UDP, from scattered pages. */
	bool segments;
	bool is_local, discards, awaits_keys, transforms, tunnels;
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
	traits.is_local = dev->flags & IFF_LOOPBACK;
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
bool rgni_has_firewall(struct net *net, bool ipv6, bool input_too)
{
	bool found = false;
#ifdef CONFIG_NETFILTER
	struct nf_hook_entries __rcu **hooks = ipv6 ? net->nf.hooks_ipv6 : net->nf.hooks_ipv4;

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

bool rgni_has_xfrm_policy(struct net *net)
{
#ifdef CONFIG_XFRM
	return READ_ONCE(net->xfrm.policy_count[XFRM_POLICY_IN]) ||
	       READ_ONCE(net->xfrm.policy_count[XFRM_POLICY_OUT]);
#else
	return false;
#endif
}
