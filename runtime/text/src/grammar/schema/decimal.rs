//! Numbers as the digits that a reply writes, so that nothing is rounded.

use std::cmp::Ordering;
use std::fmt::{self, Display};

/// From here on, an `f64` has no fraction and cannot hold every integer.
const FIRST_INEXACT: f64 = (1_u64 << 53) as f64;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Decimal {
    /// Zero is not negative.
    pub is_negative: bool,
    /// The digits before the point, without leading zeros unless they are `0`.
    pub whole: String,
    /// The digits after the point, without trailing zeros.
    pub fraction: String,
}

impl Decimal {
    pub fn of_integer(value: i128) -> Self {
        let whole = value.unsigned_abs().to_string();
        Self { is_negative: value < 0, whole, fraction: String::new() }
    }

    /// A large value is written out exactly, since readers take its digits for an exact integer.
    pub fn of_float(value: f64) -> Self {
        let magnitude = value.abs().min(f64::MAX);
        let text = match magnitude < FIRST_INEXACT {
            true => magnitude.to_string(),
            false => format!("{magnitude:.0}"),
        };
        let (whole, fraction) = text.split_once('.').unwrap_or((&text, ""));
        Self { is_negative: value < 0.0, whole: whole.to_owned(), fraction: fraction.to_owned() }
    }

    pub fn is_zero(&self) -> bool {
        self.whole == "0" && self.is_integer()
    }

    pub fn is_positive(&self) -> bool {
        !self.is_negative && !self.is_zero()
    }

    pub fn is_integer(&self) -> bool {
        self.fraction.is_empty()
    }

    /// The number without its fraction, or None if that overflows an `i128`.
    pub fn truncated(&self) -> Option<i128> {
        let whole: i128 = self.whole.parse().ok()?;
        Some(if self.is_negative { -whole } else { whole })
    }

    pub fn negated(&self) -> Self {
        Self { is_negative: self.is_positive(), ..self.clone() }
    }

    fn magnitude(&self) -> impl Ord {
        (self.whole.len(), &self.whole, &self.fraction)
    }
}

impl Ord for Decimal {
    fn cmp(&self, other: &Self) -> Ordering {
        match (self.is_negative, other.is_negative) {
            (false, false) => self.magnitude().cmp(&other.magnitude()),
            (true, true) => other.magnitude().cmp(&self.magnitude()),
            (true, false) => Ordering::Less,
            (false, true) => Ordering::Greater,
        }
    }
}

impl PartialOrd for Decimal {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Display for Decimal {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let sign = if self.is_negative { "-" } else { "" };
        let point = if self.is_integer() { "" } else { "." };
        write!(out, "{sign}{}{point}{}", self.whole, self.fraction)
    }
}
