//! `OWNER/NAME`, or `OWNER/NAME@REVISION`.

use crate::files::is_plain;

/// Every part is safe in a path and in an address.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct ModelId<'a> {
    pub(super) repository: &'a str,
    /// A commit, a tag, a branch, or a reference such as `refs/pr/1`.
    pub(super) revision: &'a str,
}

impl<'a> ModelId<'a> {
    pub(super) fn parse(name: &'a str) -> Option<Self> {
        let (repository, revision) = name.split_once('@').unwrap_or((name, "main"));
        let (owner, model) = repository.split_once('/')?;
        [owner, model].into_iter().chain(revision.split('/')).all(is_plain).then_some(Self { repository, revision })
    }

    pub(super) fn names_a_commit(&self) -> bool {
        self.revision.len() == 40 && self.revision.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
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
        fn an_id_is_split_at_its_revision(
            repository in "(?-u)\\w[\\w.-]{0,9}/\\w[\\w.-]{0,9}",
            revision in "(?-u)(refs/pr/)?\\w[\\w.]{0,9}",
        ) {
            prop_assert_eq!(ModelId::parse(&repository), Some(ModelId { repository: &repository, revision: "main" }));
            let name = format!("{repository}@{revision}");
            prop_assert_eq!(ModelId::parse(&name), Some(ModelId { repository: &repository, revision: &revision }));
        }

        #[test]
        fn no_id_leaves_its_folder_or_its_address(
            name in "(a|\\.\\.|a\\?)?/(a|a\\.|\\.|a#)(@(a|\\.\\.|/|@|%2F|é){0,4})?",
        ) {
            if let Some(ModelId { repository, revision }) = ModelId::parse(&name) {
                let path = format!("{repository}/{revision}");
                prop_assert!(Path::new(&path).components().all(|part| matches!(part, Component::Normal(_))));
                prop_assert!(path.is_ascii() && !path.contains(['?', '#', '%', '@']) && !path.contains("//"));
            }
        }
    }
}
