/* SPDX-License-Identifier: GPL-2.0 */
/* The tracepoints of rgni.ko. Addresses are IPv4, in host byte order. */

#undef TRACE_SYSTEM
#define TRACE_SYSTEM rgni

#if !defined(_RGNI_EVENTS_H) || defined(TRACE_HEADER_MULTI_READ)
#define _RGNI_EVENTS_H

#include <linux/tracepoint.h>

#define RGNI_QUAD(address) (address) >> 24, (address) >> 16 & 255, (address) >> 8 & 255, (address) & 255

TRACE_EVENT(rgni_connection,
	TP_PROTO(u32 local, u32 peer, const char *change),
	TP_ARGS(local, peer, change),
	TP_STRUCT__entry(__field(u32, local) __field(u32, peer) __string(change, change)),
	TP_fast_assign(__entry->local = local; __entry->peer = peer; __assign_str(change);),
	TP_printk("local=%u.%u.%u.%u peer=%u.%u.%u.%u %s", RGNI_QUAD(__entry->local),
		  RGNI_QUAD(__entry->peer), __get_str(change))
);

TRACE_EVENT(rgni_credits,
	TP_PROTO(u32 local, u32 peer, u32 credits, u32 window, u32 queued),
	TP_ARGS(local, peer, credits, window, queued),
	TP_STRUCT__entry(__field(u32, local) __field(u32, peer) __field(u32, credits)
			 __field(u32, window) __field(u32, queued)),
	TP_fast_assign(__entry->local = local; __entry->peer = peer; __entry->credits = credits;
		       __entry->window = window; __entry->queued = queued;),
	TP_printk("local=%u.%u.%u.%u peer=%u.%u.%u.%u credits=%u window=%u queued=%u",
		  RGNI_QUAD(__entry->local), RGNI_QUAD(__entry->peer), __entry->credits,
		  __entry->window, __entry->queued)
);

TRACE_EVENT(rgni_retransmit,
	TP_PROTO(u32 local, u32 peer, u32 frames, u32 transfers),
	TP_ARGS(local, peer, frames, transfers),
	TP_STRUCT__entry(__field(u32, local) __field(u32, peer) __field(u32, frames)
			 __field(u32, transfers)),
	TP_fast_assign(__entry->local = local; __entry->peer = peer; __entry->frames = frames;
		       __entry->transfers = transfers;),
	TP_printk("local=%u.%u.%u.%u peer=%u.%u.%u.%u frames=%u transfers=%u",
		  RGNI_QUAD(__entry->local), RGNI_QUAD(__entry->peer), __entry->frames,
		  __entry->transfers)
);

TRACE_EVENT(rgni_quiesce,
	TP_PROTO(u32 local, u32 service, u64 milliseconds),
	TP_ARGS(local, service, milliseconds),
	TP_STRUCT__entry(__field(u32, local) __field(u32, service) __field(u64, milliseconds)),
	TP_fast_assign(__entry->local = local; __entry->service = service;
		       __entry->milliseconds = milliseconds;),
	TP_printk("local=%u.%u.%u.%u service=%#x milliseconds=%llu", RGNI_QUAD(__entry->local),
		  __entry->service, __entry->milliseconds)
);

TRACE_EVENT(rgni_reset,
	TP_PROTO(u32 local, u32 service, u32 shard, bool attached),
	TP_ARGS(local, service, shard, attached),
	TP_STRUCT__entry(__field(u32, local) __field(u32, service) __field(u32, shard)
			 __field(bool, attached)),
	TP_fast_assign(__entry->local = local; __entry->service = service; __entry->shard = shard;
		       __entry->attached = attached;),
	TP_printk("local=%u.%u.%u.%u service=%#x shard=%u %s", RGNI_QUAD(__entry->local),
		  __entry->service, __entry->shard, __entry->attached ? "rebuilt" : "destroyed")
);

#endif /* _RGNI_EVENTS_H */

#undef TRACE_INCLUDE_PATH
#define TRACE_INCLUDE_PATH ../rust/rgni/sys/trace
#define TRACE_INCLUDE_FILE events
#include <trace/define_trace.h>
