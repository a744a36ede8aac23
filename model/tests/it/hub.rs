//! Downloads from a stand-in for the hub, on loopback.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;

use joulemux_model::{Folders, Model};
use sha2::{Digest, Sha256};

use crate::checkpoint::{Checkpoint, TOKENS, logits};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// Serves `folder` as `owner/name`, redirecting to storage as the hub does. `spoil` edits the weights on the way.
fn serve(folder: PathBuf, spoil: fn(&mut Vec<u8>)) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut connection in listener.incoming().map(Result::unwrap) {
            let head: Vec<String> =
                BufReader::new(&connection).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
            let path = head[0].split(' ').nth(1).unwrap();
            let name = path.rsplit('/').next().unwrap();
            let (status, body) = match fs::read(folder.join(name)) {
                Ok(file) if file == b"down" => ("503 Unavailable\r\nContent-Length: 0".into(), Vec::new()),
                Ok(file) if path.starts_with("/owner/name/") => {
                    let names =
                        format!("X-Repo-Commit: {COMMIT}\r\nX-Linked-Etag: \"{}\"", hex::encode(Sha256::digest(file)));
                    (format!("302 Found\r\nLocation: /storage/{name}\r\n{names}\r\nContent-Length: 0"), Vec::new())
                }
                Ok(mut file) if path.starts_with("/storage/") => {
                    let status = format!("200 OK\r\nContent-Length: {}", file.len());
                    if name == "model.safetensors" {
                        spoil(&mut file);
                    }
                    (status, file)
                }
                _ => ("404 Not Found\r\nContent-Length: 0".into(), Vec::new()),
            };
            connection
                .write_all(&[format!("HTTP/1.1 {status}\r\nConnection: close\r\n\r\n").into_bytes(), body].concat())
                .unwrap();
        }
    });
    url
}

fn load(checkpoint: &Checkpoint, name: &str, hub_url: Option<String>) -> Result<Model, String> {
    Model::load(name, &Folders { hub_url, ..checkpoint.folders() }, &|_| ()).map_err(|error| error.to_string())
}

#[test]
fn a_model_is_downloaded_into_the_standard_cache_and_then_loads_offline() {
    let checkpoint = Checkpoint::new();
    let expected = logits(&checkpoint.load().unwrap(), &TOKENS);
    assert!(load(&checkpoint, "owner/name", None).err().unwrap().contains("HF_HUB_OFFLINE"));
    for hub_url in [Some(serve(checkpoint.write(), |_| ())), None] {
        assert_eq!(logits(&load(&checkpoint, "owner/name", hub_url).unwrap(), &TOKENS), expected);
    }
    let root = checkpoint.folders().hub_cache.join("models--owner--name");
    assert_eq!(fs::read_to_string(root.join("refs/main")).unwrap(), COMMIT);
    assert!(
        fs::read_link(root.join(format!("snapshots/{COMMIT}/model.safetensors"))).unwrap().starts_with("../../blobs")
    );
}

#[test]
fn a_damaged_or_cut_download_leaves_nothing_behind() {
    for spoil in [(|file| file[5000] ^= 1) as fn(&mut Vec<u8>), |file| file.truncate(5000)] {
        let checkpoint = Checkpoint::new();
        let error = load(&checkpoint, "owner/name", Some(serve(checkpoint.write(), spoil))).err().unwrap();
        assert!(error.contains("cannot download") && error.contains("model.safetensors"), "{error}");
        let blobs = fs::read_dir(checkpoint.folders().hub_cache.join("models--owner--name/blobs")).unwrap();
        assert_eq!(blobs.count(), 2, "only the config and the tokenizer");
        assert!(load(&checkpoint, "owner/name", Some(serve(checkpoint.write(), |_| ()))).is_ok());
    }
}

#[test]
fn a_failed_download_of_an_optional_file_is_not_taken_for_its_absence() {
    let checkpoint = Checkpoint::new();
    fs::write(checkpoint.write().join("tokenizer_config.json"), "down").unwrap();
    let error = load(&checkpoint, "owner/name", Some(serve(checkpoint.write(), |_| ()))).err().unwrap();
    assert!(error.contains("tokenizer_config.json") && error.contains("503"), "{error}");
}

#[test]
fn a_wrong_name_says_what_a_name_can_be() {
    let checkpoint = Checkpoint::new();
    let hub_url = serve(checkpoint.write(), |_| ());
    for (name, cause) in [
        ("owner/other", "the hub has no model owner/other"),
        ("../nowhere", "is not a folder, a Hugging Face id"),
        ("synthetic:huge", "use synthetic:tiny"),
    ] {
        let error = load(&checkpoint, name, Some(hub_url.clone())).err().unwrap();
        assert!(error.contains(cause), "{error}");
    }
}
