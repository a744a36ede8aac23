//! `OWNER/NAME`, which `:QUANT` and `@REVISION` may follow in either order.

use std::fmt;

use crate::files::is_plain;

/// Every part is safe in a path and in an address.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct ModelId<'a> {
    pub(super) repository: &'a str,
    /// A commit, a tag, a branch, or a reference such as `refs/pr/1`.
    pub(super) revision: &'a str,
    /// What picks a GGUF file, such as `Q4_K_M`.
    pub(super) tag: Option<&'a str>,
}

impl<'a> ModelId<'a> {
    pub(super) fn parse(name: &'a str) -> Option<Self> {
        let (repository, revision) = name.split_once('@').unwrap_or((name, "main"));
        let id = match (repository.split_once(':'), revision.split_once(':')) {
            (Some((repository, tag)), _) => Self { repository, revision, tag: Some(tag) },
            (None, Some((revision, tag))) => Self { repository, revision, tag: Some(tag) },
            (None, None) => Self { repository, revision, tag: None },
        };
        let (owner, model) = id.repository.split_once('/')?;
        [owner, model].into_iter().chain(id.revision.split('/')).chain(id.tag).all(is_plain).then_some(id)
    }

    /// The repository's, in the cache.
    pub(super) fn folder_name(&self) -> String {
        format!("models--{}", self.repository.replace('/', "--"))
    }

    pub(super) fn names_a_commit(&self) -> bool {
        self.revision.len() == 40 && self.revision.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
    }
}

/// The one spelling of all that mean the same.
impl fmt::Display for ModelId<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.repository)?;
        if let Some(tag) = self.tag {
            write!(formatter, ":{}", tag.to_ascii_uppercase())?;
        }
        if self.revision != "main" {
            write!(formatter, "@{}", self.revision)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::path::{Component, Path};

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(joulemux_testing::proptest_config(1024))]

        #[test]
        fn an_id_is_split_at_its_revision_and_its_tag(
            repository in "(?-u)\\w[\\w.-]{0,9}/\\w[\\w.-]{0,9}",
            revision in "(?-u)(refs/pr/)?\\w[\\w.]{0,9}",
        ) {
            let id = |revision, tag| Some(ModelId { repository: &repository, revision, tag });
            for (name, expected) in [
                (repository.clone(), id("main", None)),
                (format!("{repository}@{revision}"), id(&revision, None)),
                (format!("{repository}:Q8_0"), id("main", Some("Q8_0"))),
                (format!("{repository}:Q8_0@{revision}"), id(&revision, Some("Q8_0"))),
                (format!("{repository}@{revision}:Q8_0"), id(&revision, Some("Q8_0"))),
            ] {
                prop_assert_eq!(ModelId::parse(&name), expected);
            }
        }

        #[test]
        fn no_id_leaves_its_folder_or_its_address(
            name in "(a|\\.\\.|a\\?)?/(a|a\\.|\\.|a#)(@(a|\\.\\.|/|@|%2F|é){0,4})?",
        ) {
            if let Some(ModelId { repository, revision, .. }) = ModelId::parse(&name) {
                let path = format!("{repository}/{revision}");
                prop_assert!(Path::new(&path).components().all(|part| matches!(part, Component::Normal(_))));
                prop_assert!(path.is_ascii() && !path.contains(['?', '#', '%', '@']) && !path.contains("//"));
            }
        }
    }
}
