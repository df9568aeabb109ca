// SPDX-License-Identifier: GPL-2.0

//! Numbers, addresses and keywords, which every file and parameter reads alike.

use core::net::Ipv4Addr;
use core::ops::RangeInclusive;

/// A number in decimal, or in hexadecimal after `0x`. A leading zero never means octal.
pub fn integer<T: TryFrom<i128>>(text: &str) -> Option<T> {
    let text = text.trim();
    let (sign, text) = match text.strip_prefix('-') {
        Some(rest) => (-1, rest),
        None => (1, text.strip_prefix('+').unwrap_or(text)),
    };
    let (radix, digits) = match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        Some(digits) => (16, digits),
        None => (10, text),
    };
    // The standard parser would take a second sign.
    let digits = Some(digits).filter(|it| !it.starts_with('+'))?;
    let magnitude = i128::from(u64::from_str_radix(digits, radix).ok()?);
    T::try_from(magnitude.checked_mul(sign)?).ok()
}

/// An [`integer`] in `range`.
pub fn number(text: &str, range: RangeInclusive<u32>) -> Option<u32> {
    integer(text).filter(|value| range.contains(value))
}

/// Four decimal numbers. Unlike [`Ipv4Addr`], it takes leading zeroes.
pub(crate) fn address(text: &str) -> Option<Ipv4Addr> {
    let mut parts = text.trim().split('.');
    let mut octets = [0; 4];
    for octet in &mut octets {
        *octet = parts.next()?.parse().ok()?;
    }
    parts.next().is_none().then_some(octets.into())
}

/// The one of `known` that `word` is, in either case.
pub(crate) fn keyword(word: &str, known: &[&'static str]) -> Option<&'static str> {
    let mut known = known.iter().copied();
    known.find(|it| it.eq_ignore_ascii_case(word))
}
