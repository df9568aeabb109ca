// SPDX-License-Identifier: GPL-2.0

//! Every cell against the host's own arithmetic.

use rgni_atomic::{Atomic, ByteOrder, Cell, Invalid, Op, Type, Verb};
use rgni_util::Random;

fn cell(op: Op, target: Type) -> Cell {
    let fetch = true;
    Cell { op, target, fetch }
}

/// Bits that are often at an edge: zeroes, subnormal numbers, infinities, NaNs and runs of ones.
fn edgy(random: &mut Random, target: Type) -> u64 {
    let (fraction_bits, exponents) = match target.size() {
        4 => (23, 256),
        _ => (52, 2048),
    };
    let exponent = match random.below(4) {
        0 => random.below(3),
        1 => exponents - 1 - random.below(3),
        2 => exponents / 2 - 30 + random.below(60),
        _ => random.below(exponents),
    };
    let fraction = match random.below(5) {
        0 => random.below(3),
        1 => !random.below(3),
        2 => 1 << random.below(fraction_bits),
        3 => !0 << random.below(fraction_bits),
        _ => random.bits(),
    };
    let top = random.below(2) * exponents + exponent;
    (top << fraction_bits) | (fraction & ((1 << fraction_bits) - 1))
}

/// A pair that often nearly cancels, or is just far enough apart to round.
fn pair(random: &mut Random, target: Type) -> (u64, u64) {
    let one = edgy(random, target);
    let (sign, unit) = match target.size() {
        4 => (1 << 31, 1 << 23),
        _ => (1 << 63, 1 << 52),
    };
    let other = match random.below(4) {
        0 => (one ^ sign).wrapping_add(random.below(5)).wrapping_sub(2),
        1 => ((one & !(unit - 1)) | (edgy(random, target) & ((unit - 1) | sign)))
            .wrapping_sub(unit * random.below(58)),
        _ => edgy(random, target),
    };
    (one, other & target.mask())
}

macro_rules! float_matches_the_host {
    ($name:ident, $float:ty, $target:expr) => {
        #[test]
        fn $name() {
            let random = &mut Random::new(1);
            for _ in 0..1_000_000 {
                let (old, operand) = pair(random, $target);
                let number = |bits: u64| <$float>::from_bits(bits as _);
                let (x, y) = (number(old), number(operand));
                let (least, most) = match (x.is_nan(), y.is_nan(), x.total_cmp(&y).is_le()) {
                    (false, false, true) => (x, y),
                    (false, false, false) => (y, x),
                    _ => (x.min(y), x.max(y)),
                };
                for (op, expected) in [(Op::Sum, x + y), (Op::Min, least), (Op::Max, most)] {
                    let got = number(cell(op, $target).apply(old, operand, 0));
                    let signalling = op != Op::Sum && x.is_nan() != y.is_nan();
                    // Hosts differ on a signalling NaN beside a number.
                    let expected = match signalling {
                        true if x.is_nan() => y,
                        true => x,
                        false => expected,
                    };
                    assert!(
                        got.to_bits() == expected.to_bits() || (got.is_nan() && expected.is_nan()),
                        "{op:?} of {old:#x} and {operand:#x} is {expected:e}, not {got:e}"
                    );
                }
            }
        }
    };
}

float_matches_the_host!(f32_matches_the_host, f32, Type::F32);
float_matches_the_host!(f64_matches_the_host, f64, Type::F64);

macro_rules! integer_matches_the_host {
    ($($name:ident, $integer:ty, $target:expr;)*) => {$(
        #[test]
        fn $name() {
            let random = &mut Random::new(2);
            for _ in 0..20_000 {
                let (old, operand) = pair(random, $target);
                let second = [old, random.bits()][random.below(2) as usize];
                let [x, y, z] = [old, operand, second].map(|bits| bits as $integer);
                for cell in Cell::all().filter(|cell| cell.target == $target) {
                    let expected = match cell.op {
                        Op::Min => x.min(y),
                        Op::Max => x.max(y),
                        Op::Sum => x.wrapping_add(y),
                        Op::Or => x | y,
                        Op::And => x & y,
                        Op::Xor => x ^ y,
                        Op::Write => y,
                        Op::Read => x,
                        Op::CompareSwap => [x, y][usize::from(x == z)],
                        Op::MaskedSwap => x ^ ((x ^ y) & z),
                        Op::AndXor => (x & y) ^ z,
                    };
                    // A C caller's negative operand has its sign extended.
                    let got = cell.apply(old, y as u64, z as u64);
                    assert_eq!(got, expected as u64 & $target.mask(), "{cell:?} {x} {y} {z}");
                }
            }
        }
    )*};
}

integer_matches_the_host! {
    i32_matches_the_host, i32, Type::I32;
    u32_matches_the_host, u32, Type::U32;
    i64_matches_the_host, i64, Type::I64;
    u64_matches_the_host, u64, Type::U64;
}

#[test]
fn the_table_has_the_cells_of_gni_with_and_xor_and_the_f64_sum() {
    let added =
        |cell: &Cell| cell.op == Op::AndXor || (cell.op, cell.target) == (Op::Sum, Type::F64);
    let compares = |cell: &Cell| matches!(cell.op, Op::CompareSwap | Op::MaskedSwap);
    let gni = || Cell::all().filter(|cell| !added(cell));
    assert_eq!(gni().filter(|cell| !cell.fetch).count(), 31);
    assert_eq!(gni().filter(|c| c.fetch && !compares(c)).count(), 37);
    assert_eq!(gni().filter(compares).count(), 12);
    assert_eq!(Cell::all().filter(added).count(), 10);
}

#[test]
fn only_supported_and_aligned_operations_exist() {
    let new = |cell, offset| Atomic::new(cell, offset, [0; 2]).err();
    assert_eq!(new(cell(Op::Min, Type::U32), 0), Some(Invalid::Unsupported));
    assert_eq!(new(cell(Op::Xor, Type::F64), 0), Some(Invalid::Unsupported));
    assert_eq!(new(cell(Op::Sum, Type::U64), 4), Some(Invalid::Misaligned));
    assert_eq!(new(cell(Op::Sum, Type::F32), 2), Some(Invalid::Misaligned));
    assert_eq!(new(cell(Op::Sum, Type::F32), 4), None);
    assert_eq!((Op::from_code(11), Type::from_code(6)), (None, None));
}

#[test]
fn floats_compare_by_their_bits() {
    let swap = cell(Op::CompareSwap, Type::F64);
    let (nan, negative_zero) = (f64::NAN.to_bits(), (-0.0f64).to_bits());
    assert_eq!(swap.apply(nan, 7, nan), 7);
    assert_eq!(swap.apply(0, 7, negative_zero), 0);
}

#[test]
fn an_update_changes_the_addressed_bytes_alone_and_a_verb_does_the_same() {
    let random = &mut Random::new(3);
    for cell in Cell::all().collect::<Vec<_>>().repeat(200) {
        let (word, size) = (random.bits(), cell.target.size() as usize);
        let offset = random.below(8) as usize / size * size;
        let operands = [
            random.bits(),
            [word, random.bits()][random.below(2) as usize],
        ];
        let atomic = Atomic::new(cell, 16 + offset as u32, operands).unwrap();
        assert_eq!(atomic.word(), 2);
        for order in [ByteOrder::Little, ByteOrder::Big] {
            let memory = |word: u64| match order {
                ByteOrder::Little => word.to_le_bytes(),
                ByteOrder::Big => word.to_be_bytes(),
            };
            let load = |bytes: &[u8]| {
                let push = |value: u64, byte: &u8| (value << 8) | u64::from(*byte);
                match order {
                    ByteOrder::Little => bytes.iter().rev().fold(0, push),
                    ByteOrder::Big => bytes.iter().fold(0, push),
                }
            };
            let new = atomic.update(word, order);
            let (mut before, after) = (memory(word), memory(new));
            let (old, target) = (load(&before[offset..][..size]), &after[offset..][..size]);
            assert_eq!(atomic.value_in(word, order), old);
            assert_eq!(load(target), cell.apply(old, operands[0], operands[1]));
            before[offset..][..size].copy_from_slice(target);
            assert_eq!(before, after);
            let by_verb = atomic.verb().map(|verb| match verb {
                Verb::FetchAdd(addend) => word.wrapping_add(addend),
                Verb::CompareSwap { expected, new } if expected == word => new,
                Verb::CompareSwap { .. } => word,
            });
            assert_eq!(by_verb.unwrap_or(new), new);
        }
    }
}
