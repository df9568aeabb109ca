/* SPDX-License-Identifier: GPL-2.0 */

#include "helpers.c"

/* bindgen cannot evaluate these macros. */
const unsigned int RGNI_IOC_GET_PEER = IOC_LIBCFS_GET_PEER;
const unsigned int RGNI_IOC_GET_CONN = IOC_LIBCFS_GET_CONN;
const unsigned int RGNI_IOC_ADD_PEER = IOC_LIBCFS_ADD_PEER;
const unsigned int RGNI_IOC_DEL_PEER = IOC_LIBCFS_DEL_PEER;
const unsigned int RGNI_IOC_CLOSE_CONNECTION = IOC_LIBCFS_CLOSE_CONNECTION;
const unsigned int RGNI_IOC_PUSH_CONNECTION = IOC_LIBCFS_PUSH_CONNECTION;
const unsigned int RGNI_IOC_REGISTER_MYNID = IOC_LIBCFS_REGISTER_MYNID;
const unsigned int RGNI_PEER_MULTI_RAIL = LNET_PEER_MULTI_RAIL;
const unsigned int RGNI_NI_STATUS_DOWN = LNET_NI_STATUS_DOWN;
const unsigned int RGNI_NIDSTR_SIZE = LNET_NIDSTR_SIZE;

const size_t RGNI_MSG_TXPEER_AT = offsetof(struct lnet_msg, msg_txpeer);
const size_t RGNI_MSG_SIZE = sizeof(struct lnet_msg);
const size_t RGNI_NI_SIZE = sizeof(struct lnet_ni);
