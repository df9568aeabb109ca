/* SPDX-License-Identifier: GPL-2.0 */

#include <linux/proc_fs.h>

#include "helpers.c"
