/* SPDX-License-Identifier: GPL-2.0 */

#include <linux/miscdevice.h>

#include "helpers.c"
