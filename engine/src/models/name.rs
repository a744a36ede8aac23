//! `NAME` or `ALIAS=NAME`.

use std::path::Path;

/// Where a model comes from, and what jobs call it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModelName {
    /// The alias, or else the source.
    pub id: String,
    /// A hub's id, a path or a synthetic model.
    pub source: String,
}

impl ModelName {
    /// A folder or a file wins over an alias, since its name may have a `=`.
    pub fn parse(text: &str) -> Self {
        let is_alias = |alias: &str| {
            alias.starts_with(char::is_alphanumeric) && !alias.contains(|c: char| c.is_whitespace() || c.is_control())
        };
        let aliased = text.split_once('=').filter(|(alias, source)| is_alias(alias) && !source.is_empty());
        let (id, source) = aliased.filter(|_| !Path::new(text).exists()).unwrap_or((text, text));
        Self { id: id.into(), source: source.into() }
    }

    /// Of two with one id, the later counts.
    pub(crate) fn parse_list(texts: &[String]) -> Vec<Self> {
        let mut names: Vec<Self> = Vec::new();
        for name in texts.iter().map(|text| Self::parse(text)) {
            names.retain(|earlier| earlier.id != name.id);
            names.push(name);
        }
        names
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_word_before_a_name_is_an_alias() {
        for (text, id, source) in
            [("fast=a/b:Q8_0", "fast", "a/b:Q8_0"), ("org/m:1b=runs/lr=3", "org/m:1b", "runs/lr=3")]
        {
            assert_eq!(ModelName::parse(text), ModelName { id: id.into(), source: source.into() });
        }
        for text in ["a/b", "=a/b", "a=", "a b=c", "./lr=3", "/runs/lr=3"] {
            assert_eq!(ModelName::parse(text), ModelName { id: text.into(), source: text.into() });
        }
    }
}
