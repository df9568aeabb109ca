// SPDX-License-Identifier: GPL-2.0

//! The changes of attributes that the RDMA core lets through.

use super::end::End;
use super::host::{ALL_RIGHTS, QKEY};
use crate::Input;
use rgni_roce::{Access, Changes, Mtu, Psn, QpType, State};

/// What two honest ends have told each other.
#[derive(Clone, Copy)]
pub(super) struct Agreed {
    pub(super) ipv6: bool,
    pub(super) mtu: Mtu,
    pub(super) psn: Psn,
}

fn any_rights(input: &mut Input<'_>) -> Option<Access> {
    Some(match input.one_in(8) {
        true => Access(input.word()),
        false => ALL_RIGHTS,
    })
}

fn any_of(input: &mut Input<'_>, usual: &[u8]) -> Option<u8> {
    let value = input.pick(usual);
    Some(input.near(value) as u8)
}

fn responder_settings(input: &mut Input<'_>) -> Changes {
    Changes {
        min_rnr_timer: any_of(input, &[12, 1, 0]),
        max_dest_rd_atomic: any_of(input, &[4, 1, 128]),
        ..Changes::default()
    }
}

fn with_requester_settings(input: &mut Input<'_>, changes: Changes) -> Changes {
    Changes {
        timeout: any_of(input, &[12, 14]),
        retry_cnt: any_of(input, &[7, 2]),
        rnr_retry: any_of(input, &[7, 2]),
        max_rd_atomic: any_of(input, &[4, 1, 128]),
        ..changes
    }
}

/// The next step towards sending.
pub(super) fn next_state(input: &mut Input<'_>, end: &End) -> Changes {
    let (agreed, qp_type) = (end.agreed, end.init.qp_type);
    let (state, changes) = match end.state() {
        State::Reset => {
            let changes = Changes {
                access: any_rights(input),
                qkey: Some(QKEY),
                ..Changes::default()
            };
            (State::Init, changes)
        }
        State::Init if qp_type == QpType::Ud => (State::ReadyToReceive, Changes::default()),
        State::Init => {
            let changes = Changes {
                path: Some(Some(end.machine().path())),
                mtu: Mtu::new(input.near(agreed.mtu.code()) as u32).or(Some(agreed.mtu)),
                dest_qpn: Some(end.init.number ^ 1),
                rq_psn: Some(Psn::new(input.near(agreed.psn.get()) as u32)),
                ..responder_settings(input)
            };
            (State::ReadyToReceive, changes)
        }
        State::ReadyToReceive => {
            let changes = Changes {
                sq_psn: Some(agreed.psn),
                ..Changes::default()
            };
            (State::ReadyToSend, with_requester_settings(input, changes))
        }
        State::Error => (State::Reset, Changes::default()),
        _ => (State::ReadyToSend, Changes::default()),
    };
    let state = Some(state);
    Changes { state, ..changes }
}

pub(super) fn any_allowed(input: &mut Input<'_>, end: &End) -> Changes {
    let enter = |state| Changes {
        state: Some(state),
        ..Changes::default()
    };
    match (input.below(16), end.state()) {
        (15, _) => enter(State::Reset),
        (14, _) => enter(State::Error),
        (0..=7, State::ReadyToSend) => Changes {
            report_drain: Some(input.one_in(2)),
            ..enter(State::SendDrain)
        },
        (8..=13, State::ReadyToSend) => Changes {
            access: any_rights(input),
            qkey: Some(input.near(QKEY) as u32),
            min_rnr_timer: any_of(input, &[12, 1]),
            ..Changes::default()
        },
        (0..=4, State::SendDrain) => {
            let changes = responder_settings(input);
            with_requester_settings(input, changes)
        }
        _ => next_state(input, end),
    }
}
