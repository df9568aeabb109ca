/* SPDX-License-Identifier: GPL-2.0 */

#include "helpers.c"
#include "net.c"
#include "skb.c"
#include "events.h"
#ifdef RGNI_KUNIT
#include "stand_in.c"
#endif
