// SPDX-License-Identifier: GPL-2.0
/* Rust has no EXPORT_SYMBOL. The functions are in src/exports.rs and below it. */

#include <linux/export.h>
#include <rgni.h>

EXPORT_SYMBOL_GPL(rgni_interface_node);
EXPORT_SYMBOL_GPL(rgni_open);
EXPORT_SYMBOL_GPL(rgni_shutdown);
EXPORT_SYMBOL_GPL(rgni_close);
EXPORT_SYMBOL_GPL(rgni_configure);
EXPORT_SYMBOL_GPL(rgni_submit);
EXPORT_SYMBOL_GPL(rgni_accept);
EXPORT_SYMBOL_GPL(rgni_refuse);
EXPORT_SYMBOL_GPL(rgni_hold);
EXPORT_SYMBOL_GPL(rgni_release);
EXPORT_SYMBOL_GPL(rgni_peer_at);
EXPORT_SYMBOL_GPL(rgni_peer_control);
EXPORT_SYMBOL_GPL(rgni_quiesce_limit);
EXPORT_SYMBOL_GPL(rgni_quiesce);
EXPORT_SYMBOL_GPL(rgni_resume);
EXPORT_SYMBOL_GPL(rgni_is_quiesced);
EXPORT_SYMBOL_GPL(rgni_reset);
EXPORT_SYMBOL_GPL(rgni_report);
EXPORT_SYMBOL_GPL(rgni_clear_stats);
EXPORT_SYMBOL_GPL(rgni_set_fault_hook);
EXPORT_SYMBOL_GPL(rgni_atomic_supported);
EXPORT_SYMBOL_GPL(rgni_atomic);
EXPORT_SYMBOL_GPL(rgni_atomic_words);
EXPORT_SYMBOL_GPL(rgni_atomic_counters);
EXPORT_SYMBOL_GPL(rgni_channel_open);
EXPORT_SYMBOL_GPL(rgni_channel_close);
EXPORT_SYMBOL_GPL(rgni_channel_add_filter);
EXPORT_SYMBOL_GPL(rgni_channel_remove_filter);
EXPORT_SYMBOL_GPL(rgni_channel_send);
EXPORT_SYMBOL_GPL(rgni_channel_inject);
EXPORT_SYMBOL_GPL(rgni_channel_receive);
EXPORT_SYMBOL_GPL(rgni_channel_counters);
EXPORT_SYMBOL_GPL(rgni_port_at);
EXPORT_SYMBOL_GPL(rgni_wait_ports);
EXPORT_SYMBOL_GPL(rgni_health);
EXPORT_SYMBOL_GPL(rgni_reset_iface);
