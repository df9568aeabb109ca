/* SPDX-License-Identifier: GPL-2.0 */
/* The tracepoint of rdma_rroce.ko. */

#undef TRACE_SYSTEM
#define TRACE_SYSTEM rroce

#if !defined(_RROCE_EVENTS_H) || defined(TRACE_HEADER_MULTI_READ)
#define _RROCE_EVENTS_H

#include <linux/tracepoint.h>

TRACE_EVENT(rroce_recovery,
	TP_PROTO(u32 qp, const char *counter),
	TP_ARGS(qp, counter),
	TP_STRUCT__entry(__field(u32, qp) __string(counter, counter)),
	TP_fast_assign(__entry->qp = qp; __assign_str(counter);),
	TP_printk("qp=%u %s", __entry->qp, __get_str(counter))
);

#endif /* _RROCE_EVENTS_H */

#undef TRACE_INCLUDE_PATH
#define TRACE_INCLUDE_PATH ../rust/rroce/sys
#define TRACE_INCLUDE_FILE events
#include <trace/define_trace.h>
