//! FP8 in the E4M3 format: a sign, four bits of exponent and three of mantissa, and no infinity.

pub const MAX: f32 = 448.0;
const NAN: u8 = 0x7f;
const SMALLEST_NORMAL: f32 = 1.0 / 64.0;
/// Subnormal codes count in steps of one over this.
const SUBNORMAL_STEPS: f32 = 512.0;
/// The bits of an f32's mantissa that a code has no room for.
const DROPPED_BITS: u32 = 20;
/// The difference between the two formats' exponent biases, in a code's position.
const REBIAS: u32 = (127 - 7) << 3;

#[inline]
pub fn is_nan(code: u8) -> bool {
    code & NAN == NAN
}

#[inline]
pub fn decode(code: u8) -> f32 {
    let magnitude = match code & 0x7f {
        NAN => f32::NAN,
        steps @ 0..8 => f32::from(steps) / SUBNORMAL_STEPS,
        normal => f32::from_bits((u32::from(normal) + REBIAS) << DROPPED_BITS),
    };
    if code & 0x80 == 0 { magnitude } else { -magnitude }
}

/// Rounds to the nearest code, and to the even one of two. It saturates at [`MAX`].
#[inline]
pub fn encode(value: f32) -> u8 {
    /// Adding it rounds to an integer, which lands in the low bits of the mantissa.
    const ROUNDER: f32 = (1 << 23) as f32;
    let magnitude = value.abs().min(MAX);
    let bits = magnitude.to_bits();
    let code = if value.is_nan() {
        NAN.into()
    } else if magnitude < SMALLEST_NORMAL {
        (magnitude * SUBNORMAL_STEPS + ROUNDER).to_bits()
    } else {
        let just_under_half = (1 << (DROPPED_BITS - 1)) - 1;
        let is_odd = bits >> DROPPED_BITS & 1;
        ((bits + just_under_half + is_odd) >> DROPPED_BITS) - REBIAS
    };
    code as u8 | (value.to_bits() >> 24) as u8 & 0x80
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_code_has_the_value_that_its_fields_define() {
        for code in 0..NAN {
            let (exponent, mantissa) = (i32::from(code >> 3), f32::from(code & 7) / 8.0);
            let significand = if exponent == 0 { mantissa } else { 1.0 + mantissa };
            let wanted = significand * 2.0_f32.powi(exponent.max(1) - 7);
            assert_eq!([decode(code), decode(code | 0x80)], [wanted, -wanted]);
        }
        assert!(decode(NAN).is_nan() && decode(NAN - 1) == MAX);
    }

    #[test]
    fn encoding_rounds_to_nearest_even_and_saturates() {
        for code in 0..NAN - 1 {
            let middle = decode(code).midpoint(decode(code + 1));
            let values = [decode(code), middle.next_down(), middle, middle.next_up()];
            let wanted = [code, code, code.next_multiple_of(2), code + 1];
            assert_eq!(values.map(encode), wanted);
            assert_eq!(values.map(|value| encode(-value)), wanted.map(|code| code | 0x80));
        }
        assert_eq!([1e9, f32::NEG_INFINITY].map(|value| decode(encode(value))), [MAX, -MAX]);
        assert!(is_nan(encode(f32::NAN)));
    }
}
