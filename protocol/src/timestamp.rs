//! A moment in a signed entry.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use utoipa::ToSchema;

/// A moment by the signer's own clock, in RFC 3339.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ToSchema)]
#[schema(value_type = String, format = DateTime)]
pub struct Timestamp(u64);

impl Timestamp {
    /// From the microseconds since 1970.
    pub fn from_us(at_us: u64) -> Self {
        Self(at_us)
    }

    /// The microseconds since 1970.
    pub fn as_us(self) -> u64 {
        self.0
    }
}

impl fmt::Display for Timestamp {
    /// A moment that no calendar holds is shown as its number.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match i64::try_from(self.0).map(jiff::Timestamp::from_microsecond) {
            Ok(Ok(timestamp)) => write!(formatter, "{timestamp}"),
            _ => write!(formatter, "{} µs", self.0),
        }
    }
}

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let timestamp: jiff::Timestamp = String::deserialize(deserializer)?.parse().map_err(de::Error::custom)?;
        let at_us = u64::try_from(timestamp.as_microsecond()).map_err(|_| de::Error::custom("it is before 1970"))?;
        Ok(Self(at_us))
    }
}
