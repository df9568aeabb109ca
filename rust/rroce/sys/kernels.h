/* SPDX-License-Identifier: GPL-2.0 */
/* Gives Linux 7.0 the names of later kernels. It must come before the kernel's headers. */

#ifndef RGNI_HAS_UMEM_GET_VA
#define ib_umem_get_va ib_umem_get
#endif

#ifndef RGNI_HAS_RESIZE_USER_CQ
#define resize_cq resize_user_cq
#endif

/* What the tunnel functions take for a socket. */
#define tunnel_of(socket_) \
	_Generic(udp_tunnel_sock_release, void (*)(struct sock *): (socket_)->sk, default: (socket_))
