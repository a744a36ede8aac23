//! `OWNER/NAME:QUANT`: one model among a repository's GGUF files, picked by its name as llama.cpp picks it.

use std::collections::BTreeSet;
use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::client::FileLookup;
use super::retry::retry;
use super::{HubSnapshot, Repository};
use crate::files::{is_plain, read_optional_text, write_to_cache};
use crate::gguf::{PartName, is_model_file};
use crate::{Error, Folders, Progress};

/// The file that a tag names in one commit.
pub(crate) struct GgufSnapshot<'a> {
    snapshot: HubSnapshot<'a>,
    /// The whole model, or its first part.
    file: String,
}

impl<'a> GgufSnapshot<'a> {
    /// Resolves the commit and picks the file, but fetches none.
    pub(crate) fn open(name: &'a str, folders: &'a Folders, progress: &'a dyn Fn(Progress<'_>)) -> Result<Self, Error> {
        let snapshot =
            HubSnapshot::resolve(name, folders, progress, |repository| Ok(repository.list(repository.id.revision)?.0))?;
        let tag = snapshot.repository.id.tag.unwrap_or_default();
        let files = match snapshot.listed_files() {
            Ok(files) => files,
            // A cache that another tool has filled serves while the hub is down, as it does offline.
            Err(error) => {
                Some(files_under(&snapshot.folder)).filter(|files| pick(files, tag).is_some()).ok_or(error)?
            }
        };
        let Some(file) = pick(&files, tag).cloned() else {
            let repository = snapshot.repository.id.repository;
            return Err(Error::NotFound(match Vec::from_iter(tags(&files)).join(", ") {
                tags if tags.is_empty() => format!("{repository} has no GGUF files; leave out `:{tag}`"),
                tags => format!("{repository} has no GGUF file for {tag}, but only for these: {tags}"),
            }));
        };
        Ok(Self { snapshot, file })
    }

    pub(crate) fn commit(&self) -> &str {
        self.snapshot.commit()
    }

    /// Where [`Self::fetch`] puts the file.
    pub(crate) fn path(&self) -> PathBuf {
        self.snapshot.folder.join(&self.file)
    }

    /// The file as it streams from the hub, to read its start. `None` if it is here already, or at any fault.
    pub(crate) fn preview(&self) -> Option<impl Read> {
        let Repository { client, id, .. } = &self.snapshot.repository;
        let client = client.as_ref().filter(|_| !self.path().exists())?;
        let FileLookup::Found(remote) = client.look_up(id.repository, self.commit(), &self.file).ok()? else {
            return None;
        };
        let (_, body) = client.get(&remote, 0).ok()?;
        Some(body.into_reader())
    }

    /// Fetches every part. The pin comes last, so that it never names half a model.
    pub(crate) fn fetch(&self) -> Result<(), Error> {
        self.snapshot.require(&self.file)?;
        if let Some(first) = PartName::parse(&self.file) {
            for number in 2..=first.count {
                self.snapshot.require(&PartName { number, ..first }.to_string())?;
            }
        }
        self.snapshot.save_pin()
    }
}

/// Says which tags to choose from, if the repository's only weights are GGUF files. The hub is asked once at most.
pub(crate) fn suggest_tags(name: &str, folders: &Folders) -> Option<Error> {
    let (repository, pin) = Repository::new(name, folders, &|_| ()).ok()?;
    let files = match &repository.client {
        Some(client) => client.list(repository.id.repository, repository.id.revision).ok()??.files(),
        None => files_under(&repository.root.join("snapshots").join(pin?.commit().ok()??)),
    };
    let tags = tags(&files);
    let example = tags.get("Q4_K_M").or(tags.first())?;
    let message = format!(
        "{name} holds GGUF files; name one by its type, as in {name}:{example}. It has these: {}",
        Vec::from_iter(tags.iter().cloned()).join(", ")
    );
    (!files.iter().any(|file| file.ends_with(".safetensors"))).then_some(Error::NotFound(message))
}

impl HubSnapshot<'_> {
    /// A commit's files never change, so the hub is asked for them once.
    fn listed_files(&self) -> Result<Vec<String>, Error> {
        match read_optional_text(&self.repository.list_path(&self.commit))? {
            Some(list) => Ok(list.lines().filter(|file| is_plain_path(file)).map(String::from).collect()),
            None => Ok(self.repository.list(&self.commit)?.1),
        }
    }
}

impl Repository<'_> {
    /// Asks the hub for a revision's commit and files.
    fn list(&self, revision: &str) -> Result<(String, Vec<String>), Error> {
        let client = self.client("the GGUF file")?;
        let unknown = || Error::NotFound(format!("the hub has no model {}, and there is no such file", self.name));
        let listing = retry(|| client.list(self.id.repository, revision))?.ok_or_else(unknown)?;
        let commit = listing.commit().ok_or_else(unknown)?.to_owned();
        let mut files = listing.files();
        files.retain(|file| is_plain_path(file));
        // The copy merely saves a request, so a cache that cannot take it is no fault.
        let _ = write_to_cache(&self.list_path(&commit), files.join("\n").as_bytes());
        Ok((commit, files))
    }

    fn list_path(&self, commit: &str) -> PathBuf {
        self.root.join(".joulemux/files").join(commit)
    }
}

fn is_plain_path(file: &str) -> bool {
    file.split('/').all(is_plain)
}

/// The paths of the files in a folder and its subfolders, from that folder.
pub(super) fn files_under(folder: &Path) -> Vec<String> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let Ok(name) = entry.file_name().into_string() else { continue };
        if entry.file_type().is_ok_and(|file_type| file_type.is_dir()) {
            files.extend(files_under(&entry.path()).into_iter().map(|file| format!("{name}/{file}")));
        } else {
            files.push(name);
        }
    }
    files
}

/// The first model, by name, whose path has the tag as a whole word. So `F16` does not pick a BF16 file.
fn pick<'a>(files: &'a [String], tag: &str) -> Option<&'a String> {
    let tag = tag.to_ascii_uppercase();
    let has_tag = |file: &&String| {
        let path = format!("/{}", file.to_ascii_uppercase());
        path.match_indices(['/', '-', '.'])
            .any(|(at, _)| path[at + 1..].strip_prefix(&tag).is_some_and(|rest| rest.starts_with(['-', '.'])))
    };
    files.iter().filter(|file| is_model_file(file)).filter(has_tag).min()
}

/// The last word of each model's name.
fn tags(files: &[String]) -> BTreeSet<String> {
    let tag = |file: &String| {
        let stem = PartName::parse(file).map_or(file.trim_end_matches(".gguf"), |part| part.stem);
        stem.rsplit(['/', '-', '.']).next().map(str::to_ascii_uppercase)
    };
    files.iter().filter(|file| is_model_file(file) && is_plain_path(file)).filter_map(tag).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_picks_a_model_by_a_whole_word_in_any_case() {
        let files = [
            "BF16/m-BF16-00002-of-00002.gguf",
            "BF16/m-BF16-00001-of-00002.gguf",
            "a-mmproj-F16.gguf",
            "m-Q4_0_4_4.gguf",
            "m-UD-Q4_K_XL.gguf",
            "m-f16.gguf",
            "m-q8_0.bin",
            "m.Q4_0.gguf",
        ]
        .map(String::from);
        for (tag, index) in [("bf16", 1), ("F16", 5), ("q4_0", 7), ("Q4_K_XL", 4), ("UD-Q4_K_XL", 4)] {
            assert_eq!(pick(&files, tag), Some(&files[index]), "{tag}");
        }
        assert_eq!(["Q4_K", "Q8_0", "4_0"].map(|tag| pick(&files, tag)), [None; 3]);
        assert_eq!(Vec::from_iter(tags(&files)), ["BF16", "F16", "Q4_0", "Q4_0_4_4", "Q4_K_XL"]);
    }
}
