// SPDX-License-Identifier: GPL-2.0
/* Helpers for packets. */

#include "headers.h"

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

/* Under RCU. */
struct net_device *rgni_skb_addressee(const struct sk_buff *skb)
{
	struct net *net = dev_net(skb->dev);

	if (IS_ENABLED(CONFIG_IPV6) && ip_hdr(skb)->version == 6)
		return ipv6_dev_find(net, &ipv6_hdr(skb)->daddr, NULL);
	return __ip_dev_find(net, ip_hdr(skb)->daddr, false);
}

/* Counts it as UDP does for a port on which nobody listens. */
void rgni_udp_drop(struct sock *sk, struct sk_buff *skb)
{
	SNMP_INC_STATS(__UDPX_MIB(sk, ip_hdr(skb)->version == 4), UDP_MIB_NOPORTS);
	kfree_skb_reason(skb, SKB_DROP_REASON_NO_SOCKET);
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
