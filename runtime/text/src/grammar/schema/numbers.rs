//! Regexes for the numbers within bounds.
//!
//! A reader rounds a number's digits to an `f64`, which turns `0.99999999999999999` into 1. So an
//! exclusive bound becomes the nearest `f64` inside it, which rounding cannot cross.

use llguidance::derivre::RegexAst::{self, And, Byte, Concat, EmptyString, NoMatch, Or, Repeat};
use serde_json::Number;

use super::decimal::Decimal;

/// With these limits on the digits and the exponent, no number overflows an `f64`.
const ANY_NUMBER: &str = r"-?(0|[1-9][0-9]{0,199})(\.[0-9]+)?([eE](\+?[0-9]{1,2}|-[0-9]{1,3}))?";
const MAX_WHOLE_DIGITS: usize = 200;
/// A multiple stays one only if its reader keeps every digit, in an `i64` or an `f64`.
const EXACT_INTEGER_DIGITS: usize = 18;
pub const EXACT_FLOAT_DIGITS: usize = 15;
/// A mask has to search pairs of a length and a remainder. With more remainders than this, that
/// would be too much work, so the multiples may have any length.
const MAX_REMAINDERS_WITH_A_LENGTH: u32 = 100;
/// The largest divisor in everyday use for which a mask's search usually stays within its bound.
const MAX_CHEAP_REMAINDERS: u32 = 1024;
const MAX_LISTED_MULTIPLES: i128 = 1024;
/// Stands in for the smallest positive `f64`, which has 324 digits.
const SMALLEST_POSITIVE: f64 = 1e-40;
/// The request's reader rounds the integers that 64 bits cannot hold.
pub const FIRST_ROUNDED: f64 = i64::MAX as f64;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Domain {
    Integers,
    Reals,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Bound {
    pub value: Number,
    pub is_exclusive: bool,
}

impl Bound {
    /// The least number that this allows as a minimum.
    pub fn least(&self, domain: Domain) -> Decimal {
        self.least_when_scaled(1, domain)
    }

    /// The greatest number that this allows as a maximum.
    pub fn greatest(&self, domain: Domain) -> Decimal {
        self.least_when_scaled(-1, domain).negated()
    }

    fn least_when_scaled(&self, sign: i8, domain: Domain) -> Decimal {
        let integer = self.value.as_i128().map(|integer| integer * i128::from(sign));
        let nearest = self.value.as_f64().unwrap_or_default() * f64::from(sign);
        let is_outside = match integer {
            Some(integer) if domain == Domain::Integers => {
                return Decimal::of_integer(integer + i128::from(self.is_exclusive));
            }
            Some(integer) => (nearest as i128) < integer + i128::from(self.is_exclusive),
            None => self.is_exclusive || nearest.abs() >= FIRST_ROUNDED,
        };
        let least = match is_outside {
            true if nearest == 0.0 => SMALLEST_POSITIVE,
            true => nearest.next_up(),
            false => nearest,
        };
        Decimal::of_float(if domain == Domain::Integers { least.ceil() } else { least })
    }
}

/// The divisor of `multipleOf`: `digits` × 10^(`zeros` - `scale`). At most one of those two is not 0.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Step {
    digits: u32,
    zeros: u32,
    scale: u32,
}

impl Step {
    /// None if it is zero, or would overflow the 32 bits in which derivre computes remainders.
    pub fn new(divisor: &Decimal) -> Option<Self> {
        let written = format!("{}{}", divisor.whole, divisor.fraction);
        let significant = written.trim_end_matches('0');
        let digits: u32 = significant.parse().ok()?;
        let zeros = (written.len() - significant.len()) as u32;
        let scale = divisor.fraction.len() as u32;
        if digits > 1 {
            let largest_digit = 10_u32.checked_pow(scale)?.checked_mul(9)?;
            digits.checked_mul(10)?.checked_add(largest_digit)?;
        }
        Some(Self { digits, zeros, scale })
    }

    /// Whether finding its multiples can be more work than a request may take.
    pub fn is_costly(self) -> bool {
        self.digits > MAX_CHEAP_REMAINDERS
    }

    pub fn divides(self, number: &Decimal) -> bool {
        let scale = self.scale as usize;
        let scaled = format!("{}{:0<scale$}", number.whole, number.fraction);
        let Some(head) = scaled.strip_suffix(&"0".repeat(self.zeros as usize)) else {
            return number.is_zero();
        };
        let shift_in = |rest: u32, digit: u8| (rest * 10 + u32::from(digit - b'0')) % self.digits;
        number.fraction.len() <= scale && head.bytes().fold(0, shift_in) == 0
    }

    /// Tells which well-formed numbers without a sign are multiples. It has a state for each
    /// remainder, so powers of ten are matched by their spelling instead.
    fn multiples(self) -> RegexAst {
        let head = match (self.digits, self.scale) {
            (1, 0) => any_digits(),
            (1, scale) => RegexAst::Regex(format!(r"[0-9]+(\.[0-9]{{1,{scale}}})?")),
            (digits, scale) => RegexAst::MultipleOf(digits, scale),
        };
        let zeros = Repeat(Box::new(Byte(b'0')), self.zeros, self.zeros);
        Or(vec![Byte(b'0'), Concat(vec![head, zeros])])
    }

    fn integer(self) -> Option<i128> {
        let value = 10_i128.checked_pow(self.zeros)?.checked_mul(self.digits.into());
        value.filter(|_| self.scale == 0)
    }

    fn exact_whole_digits(self) -> usize {
        match self.scale {
            0 => EXACT_INTEGER_DIGITS,
            scale => EXACT_FLOAT_DIGITS.saturating_sub(scale as usize).max(1),
        }
    }
}

/// Both ends are inclusive.
pub struct Range {
    pub domain: Domain,
    pub min: Option<Decimal>,
    pub max: Option<Decimal>,
    pub steps: Vec<Step>,
}

impl Range {
    pub fn contains(&self, number: &Decimal) -> bool {
        self.min.as_ref().is_none_or(|min| min <= number)
            && self.max.as_ref().is_none_or(|max| number <= max)
            && self.steps.iter().all(|step| step.divides(number))
    }

    /// Its multiples of `stride`, if no more than `limit` have to be looked at.
    pub fn few_integers(&self, stride: i128, limit: i128) -> Option<Vec<Decimal>> {
        let first = self.min.as_ref()?.truncated()? / stride;
        let last = self.max.as_ref()?.truncated()? / stride;
        let multiples = (first..=last).map(|factor| Decimal::of_integer(factor * stride));
        let fitting = multiples.filter(|multiple| self.contains(multiple));
        (last.saturating_sub(first) < limit).then(|| fitting.collect())
    }

    /// Only a number without bounds may have an exponent. Unless there are steps, the regex is
    /// `NoMatch` or matches something.
    pub fn regex(&self) -> RegexAst {
        match (&self.min, &self.max) {
            (None, None) if self.domain == Domain::Reals && self.steps.is_empty() => {
                return RegexAst::Regex(ANY_NUMBER.to_owned());
            }
            (Some(min), Some(max)) if min > max => return NoMatch,
            _ => {}
        }
        // A search for the multiples of a large divisor costs more than a short list of them.
        let is_large = |step: &&Step| step.digits > MAX_REMAINDERS_WITH_A_LENGTH;
        let stride = self.steps.iter().find(is_large).and_then(|step| step.integer());
        if let Some(multiples) = stride.and_then(|it| self.few_integers(it, MAX_LISTED_MULTIPLES)) {
            return Or(multiples.iter().map(|it| RegexAst::Literal(it.to_string())).collect());
        }
        let mut signs = Vec::new();
        if self.max.as_ref().is_none_or(|max| !max.is_negative) {
            let least = self.min.as_ref().filter(|min| min.is_positive());
            signs.push(self.magnitudes(least, self.max.as_ref()));
        }
        if self.min.as_ref().is_none_or(|min| min.is_negative) {
            let least = self.max.as_ref().filter(|max| max.is_negative);
            let magnitudes = self.magnitudes(least, self.min.as_ref());
            let zeros = any_number_of(Or(vec![Byte(b'0'), Byte(b'.')]));
            let not_zero = Concat(vec![zeros, digit(b'1', b'9'), any_digits(), any_fraction()]);
            signs.push(Concat(vec![Byte(b'-'), And(vec![magnitudes, not_zero])]));
        }
        Or(signs)
    }

    /// Numbers without a sign, between the magnitudes of two others.
    fn magnitudes(&self, least: Option<&Decimal>, greatest: Option<&Decimal>) -> RegexAst {
        let whole = whole_part(self.most_whole_digits(least, greatest));
        let syntax = match self.domain {
            Domain::Integers => whole,
            Domain::Reals => Concat(vec![whole, any_fraction()]),
        };
        let mut conditions = vec![syntax];
        conditions.extend(least.map(at_least));
        conditions.extend(greatest.map(at_most));
        conditions.extend(self.steps.iter().map(|step| step.multiples()));
        And(conditions)
    }

    fn most_whole_digits(
        &self,
        least: Option<&Decimal>,
        greatest: Option<&Decimal>,
    ) -> Option<usize> {
        let remainders = self.steps.iter().map(|step| step.digits).fold(1, u32::saturating_mul);
        if remainders > MAX_REMAINDERS_WITH_A_LENGTH {
            return None;
        }
        let digits_of = |bound: Option<&Decimal>| bound.map_or(0, |bound| bound.whole.len());
        let exact_digits = self.steps.iter().map(|step| step.exact_whole_digits()).min();
        let most_digits = exact_digits.unwrap_or(MAX_WHOLE_DIGITS.max(digits_of(greatest)));
        Some(most_digits.max(digits_of(least)))
    }
}

/// Tells which well-formed numbers without a sign are at least as large as `bound`'s magnitude.
fn at_least(bound: &Decimal) -> RegexAst {
    let fraction = bound.fraction.bytes().rev().fold(any_digits(), |rest, own| {
        Or(vec![Concat(vec![digit(own + 1, b'9'), any_digits()]), Concat(vec![Byte(own), rest])])
    });
    let tail = if bound.is_integer() { any_fraction() } else { Concat(vec![Byte(b'.'), fraction]) };
    let longer = Concat(vec![digits(bound.whole.len() + 1), any_digits(), any_fraction()]);
    Or(vec![longer, same_length(&bound.whole, tail, |own| digit(own + 1, b'9'))])
}

/// Tells which well-formed numbers without a sign are at most as large as `bound`'s magnitude.
fn at_most(bound: &Decimal) -> RegexAst {
    let fraction = bound.fraction.bytes().rev().fold(any_number_of(Byte(b'0')), |rest, own| {
        let smaller = Concat(vec![digit(b'0', own - 1), any_digits()]);
        Or(vec![EmptyString, smaller, Concat(vec![Byte(own), rest])])
    });
    let tail = Or(vec![EmptyString, Concat(vec![Byte(b'.'), fraction])]);
    let fewer_digits = Repeat(Box::new(digit(b'0', b'9')), 0, bound.whole.len() as u32 - 1);
    let shorter = Concat(vec![fewer_digits, any_fraction()]);
    Or(vec![shorter, same_length(&bound.whole, tail, |own| digit(b'0', own - 1))])
}

/// `whole` and then `tail`, or a number of that length whose first other digit is `beyond` its own.
fn same_length(whole: &str, tail: RegexAst, beyond: impl Fn(u8) -> RegexAst) -> RegexAst {
    whole.bytes().rev().enumerate().fold(tail, |rest, (digits_after, own)| {
        let differs_here = Concat(vec![beyond(own), digits(digits_after), any_fraction()]);
        Or(vec![differs_here, Concat(vec![Byte(own), rest])])
    })
}

fn whole_part(most_digits: Option<usize>) -> RegexAst {
    let most_more = most_digits.map_or(u32::MAX, |digits| digits as u32 - 1);
    let more = Repeat(Box::new(digit(b'0', b'9')), 0, most_more);
    Or(vec![Byte(b'0'), Concat(vec![digit(b'1', b'9'), more])])
}

fn any_fraction() -> RegexAst {
    Or(vec![EmptyString, Concat(vec![Byte(b'.'), digits(1), any_digits()])])
}

fn digit(first: u8, last: u8) -> RegexAst {
    let mut set = vec![0; 256 / 32];
    (first..=last).for_each(|byte| set[usize::from(byte / 32)] |= 1 << (byte % 32));
    if first <= last { RegexAst::ByteSet(set) } else { NoMatch }
}

fn digits(count: usize) -> RegexAst {
    Repeat(Box::new(digit(b'0', b'9')), count as u32, count as u32)
}

fn any_digits() -> RegexAst {
    any_number_of(digit(b'0', b'9'))
}

fn any_number_of(item: RegexAst) -> RegexAst {
    Repeat(Box::new(item), 0, u32::MAX)
}

#[cfg(test)]
mod tests {
    use llguidance::derivre::RegexBuilder;

    use super::*;

    #[test]
    fn a_range_matches_exactly_the_numbers_within_its_bounds() {
        let ends = [-120.0, -10.5, -1.0, -0.05, 0.0, 0.25, 0.5, 1.0, 9.99, 10.0, 109.0];
        let near =
            |end: f64| [-100.0, -1.0, -0.1, -0.01, 0.0, 0.01, 0.1, 1.0, 100.0].map(|by| end + by);
        let spellings = |value: f64| [0, 1, 2, 3].map(|digits| format!("{value:.digits$}"));
        let texts: Vec<_> = ends.into_iter().flat_map(near).flat_map(spellings).collect();
        let bounds: Vec<_> = ends.into_iter().flat_map(|end| [(end, false), (end, true)]).collect();
        let bound =
            |(end, is_exclusive)| Bound { value: Number::from_f64(end).unwrap(), is_exclusive };
        for domain in [Domain::Integers, Domain::Reals] {
            for (&low, &high) in
                bounds.iter().flat_map(|low| bounds.iter().map(move |it| (low, it)))
            {
                let min = Some(bound(low).least(domain));
                let max = Some(bound(high).greatest(domain));
                let range = Range { domain, min, max, steps: Vec::new() };
                let mut builder = RegexBuilder::new();
                let regex = builder.mk(&range.regex()).unwrap();
                let mut regex = builder.into_regex(regex);
                for text in &texts {
                    let value: f64 = text.parse().unwrap();
                    let fits = (low.0 < value || low == (value, false))
                        && (value < high.0 || high == (value, false))
                        && (domain == Domain::Reals || !text.contains('.'))
                        && !(value == 0.0 && text.starts_with('-'));
                    assert_eq!(regex.is_match(text), fits, "{text} in {low:?}, {high:?}");
                }
            }
        }
    }
}
