// SPDX-License-Identifier: GPL-2.0
/* Rust has no EXPORT_SYMBOL. The functions are in src/exports.rs. */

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
