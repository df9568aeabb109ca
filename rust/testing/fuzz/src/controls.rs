// SPDX-License-Identifier: GPL-2.0

//! Any text into the parser of each control file.
//!
//! What is taken must mean the same when written out again, and must not take a further word.

use crate::Input;
use rgni_control::{number, FaultLine, Inquiry, Mark, NodeCommand, PeerName, Rule};
use rgni_sim::Dice;
use rgni_util::Random;

const LINES: &str = "quiesce|quiesce 25|resume|reset|reset-interface gip0|clear|all off|\
    quiesce-interface gip 25|resume-interface 192.0.2.1@gip|connect gip 192.0.2.2|\
    disconnect gip 192.0.2.2|forget 192.0.2.1 192.0.2.2|\
    send always|map once|rdma skip 2 times 3 one_in 4|ping 192.0.2.1 192.0.2.2 250|\
    info 192.0.2.1 192.0.2.2 4294967295|up 7|down 192.0.2.7|192.0.2.255|7|16777216";

pub(crate) fn seed(random: &mut Random) -> Vec<u8> {
    let mut line = Vec::from(random.pick(&Vec::from_iter(LINES.split('|'))));
    if random.chance(50) {
        let place = random.below(line.len() as u64) as usize;
        line.insert(place, random.pick(b" \t\n+-.09x"));
    }
    line
}

fn write_command(command: NodeCommand<'_>) -> String {
    match command {
        NodeCommand::Quiesce(None) => "quiesce".into(),
        NodeCommand::Quiesce(Some(seconds)) => format!("quiesce {seconds}"),
        NodeCommand::QuiesceInterface(name, None) => format!("quiesce-interface {}", name.0),
        NodeCommand::QuiesceInterface(name, Some(seconds)) => {
            format!("quiesce-interface {} {seconds}", name.0)
        }
        NodeCommand::Resume => "resume".into(),
        NodeCommand::ResumeInterface(name) => format!("resume-interface {}", name.0),
        NodeCommand::Reset => "reset".into(),
        NodeCommand::ResetInterface(name) => format!("reset-interface {}", name.0),
        NodeCommand::Peer(verb, name, peer) => format!("{verb:?} {} {peer}", name.0),
        NodeCommand::Clear => "clear".into(),
    }
}

fn write_fault(FaultLine { point, rule }: FaultLine<'_>) -> String {
    let Some(Rule {
        skip,
        times,
        one_in,
    }) = rule
    else {
        return format!("{point} off");
    };
    assert!(times > 0 && one_in > 0);
    format!("{point} times {times} one_in {one_in} skip {skip}")
}

fn write_inquiry(it: Inquiry) -> String {
    let verb = if it.wants_counters { "info" } else { "ping" };
    format!("{verb} {} {} {}", it.from, it.to, it.patience_ms)
}

pub(crate) fn run(input: &mut Input<'_>) {
    let Ok(text) = std::str::from_utf8(input.rest()) else {
        return;
    };
    macro_rules! check {
        ($parse:expr, $write:expr) => {
            if let Some(meaning) = $parse(text) {
                assert_eq!($parse(&$write(meaning)), Some(meaning));
                assert_eq!($parse(&format!("{text} more")), None);
            }
        };
    }
    check!(NodeCommand::parse, write_command);
    check!(FaultLine::parse, write_fault);
    check!(Inquiry::parse, write_inquiry);
    check!(Mark::parse, |mark: Mark| mark.to_string());
    check!(PeerName::parse, |name: PeerName| name.to_string());
    if let Some(value) = number(text, 1..=1 << 24) {
        assert!((1..=1 << 24).contains(&value));
        let plain = text.trim().to_ascii_lowercase();
        let digits = plain.trim_start_matches(['+', '0', 'x']);
        match plain.contains('x') {
            true => assert_eq!(digits, format!("{value:x}")),
            false => assert_eq!(digits, value.to_string()),
        }
    }
}
