// SPDX-License-Identifier: GPL-2.0

//! What each file takes, and what it refuses.

use rgni_control::{
    integer, number, FaultLine, IfaceName, Inquiry, Mark, NodeCommand, PeerName, PeerVerb, Rule,
};

#[track_caller]
fn assert_refuses<T>(parse: impl Fn(&'static str) -> Option<T>, lines: &'static str) {
    for line in lines.split('|') {
        assert!(parse(line).is_none(), "{line:?}");
    }
}

#[test]
fn only_whole_commands_parse() {
    assert_eq!(
        NodeCommand::parse("quiesce"),
        Some(NodeCommand::Quiesce(None))
    );
    let timed = NodeCommand::parse(" quiesce  25\n");
    assert_eq!(timed, Some(NodeCommand::Quiesce(Some(25))));
    assert_eq!(NodeCommand::parse("reset"), Some(NodeCommand::Reset));
    let bad = "|reset 1|reset-interface|quiesce x|quiesce -1|quiesce 1 2|quiesce 4294967296";
    assert_refuses(NodeCommand::parse, bad);
}

#[test]
fn a_command_for_an_interface_or_a_peer_names_it() {
    let (gip, peer) = (IfaceName("gip"), [192, 0, 2, 7].into());
    for (line, command) in [
        (
            "quiesce-interface gip",
            NodeCommand::QuiesceInterface(gip, None),
        ),
        (
            "quiesce-interface gip 9",
            NodeCommand::QuiesceInterface(gip, Some(9)),
        ),
        ("resume-interface gip", NodeCommand::ResumeInterface(gip)),
        (
            "connect gip 192.0.2.7",
            NodeCommand::Peer(PeerVerb::Connect, gip, peer),
        ),
        (
            "disconnect gip 192.0.2.7",
            NodeCommand::Peer(PeerVerb::Disconnect, gip, peer),
        ),
        (
            "Forget gip 192.0.2.07\n",
            NodeCommand::Peer(PeerVerb::Forget, gip, peer),
        ),
    ] {
        assert_eq!(NodeCommand::parse(line), Some(command));
    }
    let bad = "quiesce-interface|quiesce-interface gip x|quiesce-interface gip 1 2|resume gip|\
               resume-interface|resume-interface gip 1|forget|forget 192.0.2.7|forget gip 7|\
               forget gip 0.0.0.0|connect gip 224.0.0.1|connect gip 255.255.255.255|\
               disconnect gip 192.0.2.7 192.0.2.8";
    assert_refuses(NodeCommand::parse, bad);
}

#[test]
fn an_interface_goes_by_its_name_its_address_or_both() {
    let matches = |word| IfaceName(word).matches("gip1", [192, 0, 2, 1].into());
    assert!(["gip1", "GIP1", "192.0.2.1", "192.0.2.01@gip1"]
        .into_iter()
        .all(matches));
    assert!(
        !["gip", "192.0.2.2", "192.0.2.2@gip1", "192.0.2.1@gip", "@"]
            .into_iter()
            .any(matches)
    );
}

#[test]
fn a_fault_line_has_a_rule_or_is_off() {
    let rule = |line| FaultLine::parse(line).map(|it| (it.point, it.rule));
    let (skip, times, one_in) = (2, 3, 1);
    let burst = Rule {
        skip,
        times,
        one_in,
    };
    assert_eq!(rule("send skip 2 times 3\n"), Some(("send", Some(burst))));
    assert_eq!(rule("all off"), Some(("all", None)));
    let bad = "|send|send times|send times 0|send one_in 0|send skip -1|send off once|\
               send once off|send once more";
    assert_refuses(FaultLine::parse, bad);
}

#[test]
fn only_whole_inquiries_parse() {
    let info = Inquiry {
        wants_counters: true,
        from: [192, 0, 2, 1].into(),
        to: [192, 0, 2, 2].into(),
        patience_ms: 250,
    };
    assert_eq!(Inquiry::parse("info 192.0.2.1 192.0.2.2 250"), Some(info));
    let bad = "|ping|pong 1.1.1.1 2.2.2.2 1|ping 1.1.1 2.2.2.2 1|ping 1.1.1.1 2.2.2.2 -1|\
               ping 1.1.1.1 2.2.2.2 1 1";
    assert_refuses(Inquiry::parse, bad);
}

#[test]
fn a_peer_is_a_host_part_or_an_address() {
    assert_eq!(PeerName::parse("7"), Some(PeerName::Host(7)));
    assert_eq!(PeerName::parse("10.1.02.7"), Some(PeerName::Ip(0x0a010207)));
    let bad = "|-1|x|1.2.3|1.2.3.4.5|1.2.3.256|4294967296";
    assert_refuses(PeerName::parse, bad);
}

#[test]
fn a_mark_reads_back_as_written() {
    for line in ["up 7", "down 192.0.2.7"] {
        assert_eq!(Mark::parse(line).unwrap().to_string(), line);
    }
    assert_refuses(Mark::parse, "|up|7|sideways 7|up 7 8|down x");
}

#[test]
fn a_number_is_within_its_range() {
    assert_eq!(number("9", 1..=9), Some(9));
    assert_refuses(|text| number(text, 1..=9), "|0|10|-1|1 1|0xa");
}

#[test]
fn every_file_reads_ten_alike() {
    for ten in ["10", "010", "+10", "0xa", "0X0A", " 10 \r\n"] {
        assert_eq!(integer(ten), Some(10i64), "{ten:?}");
        assert_eq!(number(ten, 10..=10), Some(10));
        assert_eq!(PeerName::parse(ten), Some(PeerName::Host(10)));
        let line = format!("Quiesce {ten}");
        assert_eq!(
            NodeCommand::parse(&line),
            Some(NodeCommand::Quiesce(Some(10)))
        );
        let line = format!("send SKIP {ten}");
        assert_eq!(FaultLine::parse(&line).unwrap().rule.unwrap().skip, 10);
        let mark = Mark::parse(&format!("UP {ten}")).unwrap();
        assert_eq!(mark.to_string(), "up 10");
        let inquiry = Inquiry::parse(&format!("Ping 010.0.0.1  10.0.0.010 {ten}")).unwrap();
        assert_eq!(inquiry.to.octets(), [10, 0, 0, 10]);
        assert_eq!(inquiry.patience_ms, 10);
    }
    assert_eq!(integer("-0x10"), Some(-16));
    assert_eq!(integer("18446744073709551615"), Some(u64::MAX));
    let bad = "|0x|-|--1|+-1|-+1|0x+1|0x-1|1_0|1e1|0o10|1.0|a|9223372036854775808";
    assert_refuses(integer::<i64>, bad);
}
