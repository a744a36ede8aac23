//! JSON numbers as exact decimals, so that no float parser shapes a result.

use std::ops::RangeInclusive;

use serde_json::value::RawValue;

use crate::Error;

/// The setting's value times `scale`, rounded down, which must lie in `range`.
pub(super) fn scaled(name: &str, number: &RawValue, scale: i128, range: RangeInclusive<i128>) -> Result<i128, Error> {
    scaled_text(name, number.get(), scale, range)
}

/// As [`scaled`], for a number that is written as JSON would have it.
pub(super) fn scaled_text(name: &str, number: &str, scale: i128, range: RangeInclusive<i128>) -> Result<i128, Error> {
    let value = scaled_decimal(number, scale).filter(|value| range.contains(value));
    value.ok_or_else(|| Error::Unsupported(format!("the model's {name} of {number} is out of range")))
}

/// `floor(number * scale)`, if that fits.
fn scaled_decimal(number: &str, scale: i128) -> Option<i128> {
    let (mantissa, exponent) = number.split_once(['e', 'E']).unwrap_or((number, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let fraction = fraction.trim_end_matches('0');
    let scaled = format!("{whole}{fraction}").parse::<i128>().ok()?.checked_mul(scale)?;
    let exponent = exponent.parse::<i32>().ok()?.checked_sub(fraction.len() as i32)?;
    let power = 10i128.checked_pow(exponent.unsigned_abs())?;
    if exponent < 0 { Some(scaled.div_euclid(power)) } else { scaled.checked_mul(power) }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::scaled_decimal;

    #[test]
    fn decimals_are_exact() {
        for spelling in ["1e-05", "0.00001", "10E-6", "1.0e-5", "0.000010000000000000000000000"] {
            assert_eq!(scaled_decimal(spelling, 1 << 70), Some((1 << 70) / 100_000));
        }
        assert_eq!(scaled_decimal("5e+5", 2), Some(1_000_000));
        assert_eq!(scaled_decimal("1e400", 2), None);
        assert_eq!(scaled_decimal("\"1\"", 2), None);
    }

    proptest! {
        #![proptest_config(joulemux_testing::proptest_config(1024))]

        #[test]
        fn the_point_may_stand_anywhere(
            millionths in 0..1_000_000_000_000i128, point in 1..=13usize, bits in 0..60u32,
        ) {
            let digits = format!("{millionths:013}");
            let number = format!("{}.{}0e{}", &digits[..point], &digits[point..], 7 - point as i32);
            prop_assert_eq!(scaled_decimal(&number, 1i128 << bits), Some((millionths << bits) / 1_000_000i128));
        }

        #[test]
        fn any_number_is_close_to_its_float_or_is_refused(
            number in "-?[0-9]{1,25}(\\.[0-9]{1,25})?([eE][-+]?[0-9]{1,11})?",
        ) {
            if let Some(scaled) = scaled_decimal(&number, 1 << 32) {
                let float = number.parse::<f64>().unwrap() * 2f64.powi(32);
                prop_assert!((scaled as f64 - float).abs() <= 1.0 + 1e-14 * float.abs());
            }
        }
    }
}
