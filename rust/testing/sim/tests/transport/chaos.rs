// SPDX-License-Identifier: GPL-2.0

//! Seeded runs that mix traffic between several nodes with every kind of trouble.

use crate::cluster::{address, Cluster, Setup, A, B, MAX_IMMEDIATE};
use crate::ledger::{Answer, Plan};
use rgni_sim::host::{self, Trigger};
use rgni_sim::{for_seeds, Dice, Shape, Weather, ROOMY, SMALL};
use rgni_transport::{
    BulkOp, Checksum, Dialect, Notice, PeerAction, SendOptions, SpareRails, Transport,
    TransportSettings,
};
use rgni_util::{Error, Fault, Random, Span};
use rgni_wire::frame::FrameHeader;
use std::panic::{catch_unwind, AssertUnwindSafe};

const STEPS: u32 = 150;

/// How bad a run gets.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Severity {
    /// All trouble ends well within the time-out, so no message may fail.
    Passing,
    /// Nodes die, operators interfere, and outages outlast the time-out.
    Lasting,
}

/// The points after which a session carries on with no message lost.
pub(crate) fn is_harmless(point: Fault) -> bool {
    use Fault::*;
    !matches!(
        point,
        SpoilVersion | SpoilDestination | SpoilBulk | SessionTimeout | TransferTimeout
    )
}

fn any_shape(random: &mut Random, len: u32) -> Shape {
    let gaps = random.chance(if len > 100_000 { 5 } else { 30 });
    let mut up_to = |most| {
        let any = random.within(0..=most);
        random.pick(&[0, any, most])
    };
    Shape {
        offset: up_to(4095),
        gap: if gaps { up_to(500) } else { 0 },
        indent: if gaps { up_to(500) } else { 0 },
        run: up_to(5),
        on_device: random.chance(10),
    }
}

fn any_plan(random: &mut Random, severity: Severity) -> Plan {
    let len = match random.below(100) {
        0 => random.within(0..=1 << 20),
        1..=9 => random.pick(&[0, 1, MAX_IMMEDIATE, MAX_IMMEDIATE + 1, 4096]),
        10..=44 => random.within(0..=50_000),
        _ => random.within(0..=300),
    };
    let lasting = severity == Severity::Lasting;
    Plan {
        verb: random.pick(&[BulkOp::Put, BulkOp::Put, BulkOp::Get]),
        len,
        shape: any_shape(random, len),
        header_len: random.within(4..=128),
        options: SendOptions {
            bulk: random.chance(10),
            fail_fast: SpareRails {
                local: lasting && random.chance(10),
                remote: lasting && random.chance(10),
            },
            confirm: random.chance(40),
        },
        answer: match random.below(100) {
            0..=4 => Answer::Refuse,
            5 if lasting => Answer::Ignore,
            6 if lasting => Answer::Accept(len + 1),
            7..=19 => Answer::Accept(random.within(0..=len)),
            _ => Answer::Accept(len),
        },
        answer_after: Span(random.pick(&[0, 0, 0, 100, 20_000])),
        answer_shape: any_shape(random, len),
    }
}

fn any_settings(random: &mut Random, severity: Severity) -> TransportSettings {
    let lasting = severity == Severity::Lasting;
    TransportSettings {
        timeout: Span::secs(if lasting {
            random.within(5..=10).into()
        } else {
            60
        }),
        min_reconnect: Span::secs(1),
        max_reconnect: Span::secs(4),
        reconnect_when_idle: random.chance(30),
        wait_for_peer: lasting && random.chance(10),
        credits: random.pick(&[0, 4, 8, 32, 256]),
        checksum: random.pick(&[
            Checksum::Off,
            Checksum::Headers,
            Checksum::Immediate,
            Checksum::Bulk,
        ]),
        reverse_put: random.chance(40),
        reverse_get: random.chance(40),
        bulk_rate: random.pick(&[0, 0, 0, 2_000_000]),
        bulk_periods: random.pick(&[0, 4, 50]),
        quiesce_limit: Span::secs(20),
    }
}

fn any_setup(random: &mut Random, severity: Severity, setup: &mut Setup) {
    setup.settings = any_settings(random, severity);
    setup.limits = random.pick(&[ROOMY, SMALL]);
    setup.limits.window = random.pick(&[u16::MAX, rgni_hal::sizing::OWN_RECEIVES]);
    setup.limits.local_invalidate = random.chance(75);
    setup.mtu = random.pick(&[256, 1024, 4096]);
    setup.lag = Span(random.pick(&[0, 30, 2000]));
    setup.config.transfers = random.pick(&[1, 2, 8, 64]);
    setup.config.handshakes = random.pick(&[1, 16]);
    setup.config.max_immediate = random.pick(&[0, 512, MAX_IMMEDIATE, 8192]);
    setup.config.dialect.features = random.pick(&[0, Dialect::CURRENT.features, u32::MAX]);
}

struct Storm {
    cluster: Cluster,
    random: Random,
    severity: Severity,
}

impl Storm {
    fn any_node(&mut self) -> usize {
        self.random.below(self.cluster.nodes.len() as u64) as usize
    }

    /// A peer without a session has `CONNECT_WAIT` to answer, and not the whole time-out.
    fn must_be_brief(&mut self) -> bool {
        self.severity == Severity::Passing
            && (0..self.cluster.nodes.len()).any(|node| {
                let objects = self.cluster.transport(node).objects();
                objects.sessions < objects.peers
            })
    }

    fn traffic(&mut self) {
        let (from, to) = (self.any_node(), self.any_node());
        for _ in 0..self.random.pick(&[1, 1, 2, 12]) {
            let plan = any_plan(&mut self.random, self.severity);
            if self.cluster.is_up(from) {
                let error = self.cluster.try_send(from, to, plan).err();
                assert!(matches!(error, None | Some(Error::NoMemory)), "{error:?}");
            }
        }
    }

    fn trouble(&mut self) {
        let (node, other) = (self.any_node(), self.any_node());
        let lasting = self.severity == Severity::Lasting;
        let longest = match self.must_be_brief() {
            true => 1000,
            false if lasting => 15_000,
            false => 2000,
        };
        let (cluster, random) = (&mut self.cluster, &mut self.random);
        let span = Span::millis(random.below(longest));
        if !cluster.is_up(node) {
            return cluster.boot(node);
        }
        match random.below(if lasting { 19 } else { 16 }) {
            0 => cluster.network.break_qps(address(node)),
            1 => cluster.network.fail_device(address(node)),
            2 => cluster.reset(node),
            3 => cluster.detach(node, span),
            4 => cluster.network.partition(address(node), address(other)),
            5 => cluster.network.cut(address(node), address(other)),
            6 => cluster.set_link(node, random.chance(50)),
            7 => (cluster.network).set_weather(random.pick(&[Weather::FAIR, Weather::FOUL])),
            8 => cluster.quiesce(node, span),
            9 => cluster.call(node, Transport::resume),
            10 => cluster.nodes[node].busy_until = cluster.now().after(span),
            11 => drop(cluster.nodes[node].hoard.get_or_insert_with(Vec::new)),
            12 => cluster.configure(node, |all| *all = any_settings(random, self.severity)),
            13 => cluster.network.forget_routes(address(node)),
            14 => host::fail_allocations(Trigger::Percent(random.pick(&[2, 30]))),
            15 => {
                let point = random.pick(Fault::ALL);
                let (skip, times) = (random.within(0..=5), random.within(1..=3));
                let trigger = random.pick(&[Trigger::Burst { skip, times }, Trigger::Percent(10)]);
                if lasting || is_harmless(point) {
                    host::arm(point, trigger);
                }
            }
            16 if random.chance(50) => cluster.reboot(node),
            16 => cluster.crash(node),
            _ => {
                use PeerAction::*;
                let command = random.pick(&[
                    Add,
                    Connect,
                    Disconnect,
                    Delete,
                    ClearBackoff,
                    MarkDown,
                    MarkUp,
                ]);
                let peer = random.chance(80).then_some(address(other));
                let error = cluster
                    .call(node, |t, now| t.control(peer, command, now))
                    .err();
                let expected = [None, Some(Error::NoMatch), Some(Error::NoMemory)];
                assert!(expected.contains(&error) || peer.is_none(), "{error:?}");
            }
        }
    }

    fn mend(&mut self) {
        let cluster = &mut self.cluster;
        host::calm();
        cluster.network.heal();
        cluster.network.set_weather(Weather::FAIR);
        for node in 0..cluster.nodes.len() {
            if !cluster.is_up(node) {
                cluster.boot(node);
            }
            cluster.set_link(node, true);
            cluster.release_hoard(node);
        }
    }

    fn rage(&mut self) {
        let lasting = self.severity == Severity::Lasting;
        let trouble = self.random.pick(&[5, 20, 40]);
        let mut mended = self.cluster.now();
        for _ in 0..STEPS {
            match self.random.chance(trouble) {
                true => self.trouble(),
                false => self.traffic(),
            }
            let longest = match self.random.below(40) {
                0 if lasting => 15_000_000,
                0..=3 => 1_500_000,
                4..=11 => 5000,
                _ => 150,
            };
            self.cluster.run(Span(self.random.below(longest)));
            let limit = Span::secs(if self.must_be_brief() { 1 } else { 3 });
            if !lasting && self.cluster.now().since(mended) > limit {
                self.mend();
                self.cluster.drain(Span::secs(20));
                mended = self.cluster.now();
            } else if self.random.chance(4) {
                self.mend();
            }
        }
        self.mend();
    }

    /// Once the trouble is over, each node reaches each other, and no credit is missing.
    fn check_recovery(&mut self) {
        let cluster = &mut self.cluster;
        let count = cluster.nodes.len();
        if self.severity == Severity::Lasting {
            cluster.run(Span::secs(45));
            for node in 0..count {
                let mark_up = |t: &mut Transport<_>, now| t.control(None, PeerAction::MarkUp, now);
                cluster.call(node, mark_up).unwrap();
            }
        }
        cluster.drain(Span::secs(20));
        for (from, to) in (0..count * count).map(|n| (n / count, n % count)) {
            cluster.ping(from, to);
        }
        cluster.check_idle();
    }
}

/// One run. `prepare` may interfere with the cluster before it starts.
pub(crate) fn storm(seed: u64, severity: Severity, prepare: impl FnOnce(&mut Cluster)) {
    let mut random = Random::new(seed ^ ((severity as u64) << 63));
    let count = random.within(2..=4) as usize;
    let mut cluster = Cluster::new(seed, count, |_, setup| {
        any_setup(&mut random, severity, setup)
    });
    prepare(&mut cluster);
    let mut storm = Storm {
        cluster,
        random,
        severity,
    };
    storm.rage();
    storm.check_recovery();
    let cluster = storm.cluster;
    if severity == Severity::Passing {
        cluster.assert_no_failure();
        for node in 0..count {
            let ends = cluster.saw(node, |n| matches!(n, Notice::Down(_) | Notice::Closed(_)));
            assert_eq!(ends, 0, "node {node} lost a session");
        }
    }
    cluster.finish_within(Span::secs(120));
}

#[test]
fn passing_trouble_fails_no_message() {
    for_seeds(0..60, |seed| storm(seed, Severity::Passing, |_| {}));
}

#[test]
fn lasting_trouble_ends_in_true_outcomes() {
    for_seeds(0..60, |seed| storm(seed, Severity::Lasting, |_| {}));
}

#[test]
#[ignore = "long"]
fn passing_trouble_in_many_more_runs() {
    for_seeds(60..700, |seed| storm(seed, Severity::Passing, |_| {}));
}

#[test]
#[ignore = "long"]
fn lasting_trouble_in_many_more_runs() {
    for_seeds(60..700, |seed| storm(seed, Severity::Lasting, |_| {}));
}

/// What the checker says about `run`, if anything.
fn complaint(run: impl FnOnce()) -> Option<String> {
    let panic = catch_unwind(AssertUnwindSafe(run)).err()?;
    host::calm();
    panic.downcast::<String>().ok().map(|text| *text)
}

/// Has the wire number repeated frames anew, as a resume that forgot its past would.
fn renumber_repeats(cluster: &mut Cluster) {
    cluster.rewrite_headers(|_, header| header.sequence += u64::from(header.repeated));
}

#[test]
fn the_checker_catches_a_resume_that_repeats_messages() {
    let caught = (0..30).any(|seed| {
        let complaint = complaint(|| storm(seed, Severity::Passing, renumber_repeats));
        complaint.is_some_and(|text| text.contains("arrived twice"))
    });
    assert!(caught);
}

#[test]
fn the_checker_catches_a_resume_that_skips_messages() {
    let outage = |forge: fn(usize, &mut FrameHeader)| {
        let mut cluster = Cluster::pair();
        cluster.ping(A, B);
        cluster.network.partition(address(A), address(B));
        cluster.send(A, B, Plan::ping());
        cluster.run(Span::secs(1));
        cluster.rewrite_headers(forge);
        cluster.network.heal();
        cluster.finish();
    };
    assert_eq!(complaint(|| outage(|_, _| {})), None);
    // The new link drops the second frame as a duplicate, and yet acknowledges it.
    let complaint = complaint(|| {
        outage(|from, header| match from {
            A => header.sequence = header.sequence.min(1),
            _ => header.ack = 2,
        })
    });
    assert!(complaint.is_some_and(|text| text.contains("was lost")));
}
