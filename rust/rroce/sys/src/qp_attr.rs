// SPDX-License-Identifier: GPL-2.0

//! The attributes of a QP that can be changed.

use kernel::prelude::*;
use rgni_base::errno::EOPNOTSUPP;

use crate::bindings::{self, ib_qp_attr};
use crate::c_enum::c_enum;
use crate::{AhAttr, IbMtu, IbQpType};

c_enum! {
    parsed
    /// The state of a QP.
    IbQpState: u8 {
        Reset = IB_QPS_RESET,
        Init = IB_QPS_INIT,
        Rtr = IB_QPS_RTR,
        Rts = IB_QPS_RTS,
        Sqd = IB_QPS_SQD,
        Sqe = IB_QPS_SQE,
        Err = IB_QPS_ERR,
    }
}

/// Declares `QpAttr`, with the given fields as those that are plain numbers.
macro_rules! qp_attr {
    ($($name:ident: $type:ty = $bit:ident,)*) => {
        /// An `ib_qp_attr` with its mask: a field is there if its bit is set. Plain numbers are
        /// as the caller gave them, and may be out of range.
        #[derive(Clone, Copy, Default)]
        #[allow(missing_docs)]
        pub struct QpAttr {
            pub qp_state: Option<IbQpState>,
            pub path_mtu: Option<IbMtu>,
            pub ah_attr: Option<AhAttr>,
            $(pub $name: Option<$type>,)*
        }

        impl QpAttr {
            fn numbers(raw: &ib_qp_attr, mask: u32) -> Self {
                Self {
                    $($name: (mask & bindings::$bit != 0).then_some(raw.$name),)*
                    ..Self::default()
                }
            }

            /// A field that is not there becomes zero.
            pub(crate) fn to_raw(self) -> ib_qp_attr {
                let state = self.qp_state.map_or(0, |state| state as u32);
                ib_qp_attr {
                    qp_state: state,
                    cur_qp_state: state,
                    path_mtu: self.path_mtu.map_or(0, |mtu| mtu as u32),
                    ah_attr: self.ah_attr.map(AhAttr::to_raw).unwrap_or_default(),
                    port_num: 1,
                    $($name: self.$name.unwrap_or(0),)*
                    ..Default::default()
                }
            }
        }
    };
}

qp_attr! {
    qp_access_flags: c_int = IB_QP_ACCESS_FLAGS,
    qkey: u32 = IB_QP_QKEY,
    dest_qp_num: u32 = IB_QP_DEST_QPN,
    rq_psn: u32 = IB_QP_RQ_PSN,
    sq_psn: u32 = IB_QP_SQ_PSN,
    timeout: u8 = IB_QP_TIMEOUT,
    retry_cnt: u8 = IB_QP_RETRY_CNT,
    rnr_retry: u8 = IB_QP_RNR_RETRY,
    min_rnr_timer: u8 = IB_QP_MIN_RNR_TIMER,
    max_rd_atomic: u8 = IB_QP_MAX_QP_RD_ATOMIC,
    max_dest_rd_atomic: u8 = IB_QP_MAX_DEST_RD_ATOMIC,
    en_sqd_async_notify: u8 = IB_QP_EN_SQD_ASYNC_NOTIFY,
}

/// A request to change a QP.
pub struct QpModify {
    /// What is to change.
    pub attr: QpAttr,
    qp_type: IbQpType,
    mask: u32,
}

impl QpModify {
    /// # Safety
    ///
    /// With `IB_QP_AV` in the mask, the caller holds the vector's GID entry.
    pub(crate) unsafe fn from_raw(raw: &ib_qp_attr, mask: u32, qp_type: IbQpType) -> Result<Self> {
        let has = |bit| mask & bit != 0;
        if has(!bindings::IB_QP_ATTR_STANDARD_BITS | bindings::IB_QP_ALT_PATH | bindings::IB_QP_CAP)
        {
            return Err(EOPNOTSUPP);
        }
        if (has(bindings::IB_QP_PKEY_INDEX) && raw.pkey_index != 0)
            || (has(bindings::IB_QP_PORT) && raw.port_num != 1)
        {
            return Err(EINVAL);
        }
        let mut attr = QpAttr::numbers(raw, mask);
        if has(bindings::IB_QP_STATE) {
            attr.qp_state = Some(IbQpState::new(raw.qp_state).ok_or(EINVAL)?);
        }
        if has(bindings::IB_QP_PATH_MTU) {
            attr.path_mtu = Some(IbMtu::new(raw.path_mtu).ok_or(EINVAL)?);
        }
        if has(bindings::IB_QP_AV) {
            // SAFETY: By the requirements.
            attr.ah_attr = Some(unsafe { AhAttr::from_raw(&raw.ah_attr) }?);
        }
        Ok(Self {
            attr,
            qp_type,
            mask,
        })
    }

    /// Whether a QP in that state may make this transition, with just these attributes.
    pub fn is_allowed_from(&self, state: IbQpState) -> bool {
        let (next, qp_type) = (self.attr.qp_state.unwrap_or(state), self.qp_type as u32);
        // SAFETY: It indexes a table by both states and the type, and the table has every value of
        // their enums.
        unsafe { bindings::ib_modify_qp_is_ok(state as u32, next as u32, qp_type, self.mask) }
    }
}
