//! What the names of GGUF files mean.

use std::fmt;

/// Files with these in their names go with a model, and are none: projectors, importance matrices and draft heads.
const COMPANIONS: [&str; 6] = ["mmproj", "imatrix", "mtp-", "dflash-", "dspark-", "eagle3-"];

/// `STEM-00002-of-00003.gguf`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PartName<'a> {
    pub(crate) stem: &'a str,
    /// From 1.
    pub(crate) number: usize,
    pub(crate) count: usize,
}

impl<'a> PartName<'a> {
    pub(crate) fn parse(name: &'a str) -> Option<Self> {
        let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, number) = rest.rsplit_once('-')?;
        let part = Self { stem, number: number.parse::<u16>().ok()?.into(), count: count.parse::<u16>().ok()?.into() };
        (part.to_string() == name).then_some(part)
    }
}

impl fmt::Display for PartName<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}-{:05}-of-{:05}.gguf", self.stem, self.number, self.count)
    }
}

/// Whether a path is named as a whole model is, or as its first part.
pub(crate) fn is_model_file(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or(path);
    name.ends_with(".gguf")
        && !COMPANIONS.iter().any(|word| name.contains(word))
        && PartName::parse(name).is_none_or(|part| part.number == 1)
}
