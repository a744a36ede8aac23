//! A blob in the cache is named after its content: a large file by its SHA-256, and a small one by its git id.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use sha1::Sha1;
use sha2::{Digest, Sha256};

const BUFFER_BYTES: usize = 1 << 20;
const GIT_ID_DIGITS: usize = 40;
const SHA256_DIGITS: usize = 64;

/// Mirrors may give a file any other name.
pub(super) fn is_digest(name: &str) -> bool {
    matches!(name.len(), GIT_ID_DIGITS | SHA256_DIGITS) && name.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Whether the file has the content that `name` stands for. A name that is no digest fits any file.
pub(super) fn fits_name(path: &Path, name: &str) -> io::Result<bool> {
    if !is_digest(name) {
        return Ok(true);
    }
    let file = File::open(path)?;
    let digest = if name.len() == SHA256_DIGITS {
        hex_digest(Sha256::new(), file)?
    } else {
        hex_digest(Sha1::new_with_prefix(format!("blob {}\0", file.metadata()?.len())), file)?
    };
    Ok(digest.eq_ignore_ascii_case(name))
}

fn hex_digest(mut digest: impl Digest, mut file: File) -> io::Result<String> {
    let mut buffer = vec![0; BUFFER_BYTES];
    while let read_bytes @ 1.. = file.read(&mut buffer)? {
        digest.update(&buffer[..read_bytes]);
    }
    Ok(hex::encode(digest.finalize()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_file_is_named_as_git_names_it() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let git_id = "ce013625030ba8dba906f756967f9e9ca394464a";
        for (content, fits) in [("hello\n", true), ("hellp\n", false)] {
            std::fs::write(&file, content).unwrap();
            assert_eq!(fits_name(file.path(), git_id).unwrap(), fits);
        }
    }
}
