//! A stand-in for the hub and its storage host, on two loopback ports.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use sha2::{Digest, Sha256};

pub(crate) const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
pub(crate) const OLD_COMMIT: &str = "fedcba9876543210fedcba9876543210fedcba98";

/// What happens to the last file of weights on its way.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Fault {
    #[default]
    None,
    FlippedBit,
    Cut,
    /// It stops halfway, until the client goes away.
    Stall,
}

/// The repository `owner/name`. A file that reads "down" answers 503.
#[derive(Clone, Default)]
pub(crate) struct Hub {
    /// The files of `main` and [`COMMIT`].
    pub(crate) folder: PathBuf,
    /// Those of `v1`, `refs/pr/1` and [`OLD_COMMIT`].
    pub(crate) old_folder: PathBuf,
    /// Makes the repository private.
    pub(crate) token: Option<&'static str>,
    pub(crate) fault: Fault,
    /// The head of each request so far.
    pub(crate) requests: Arc<Mutex<Vec<String>>>,
}

impl Hub {
    pub(crate) fn of(folder: PathBuf) -> Self {
        Self { folder, ..Self::default() }
    }

    /// Returns the hub's address.
    pub(crate) fn serve(&self) -> String {
        self.listen(Some(self.listen(None)))
    }

    pub(crate) fn requests_with(&self, text: &str) -> Vec<String> {
        self.requests.lock().unwrap().iter().filter(|head| head.contains(text)).cloned().collect()
    }

    /// The hub knows the address of its storage; the storage host needs none.
    fn listen(&self, storage_url: Option<String>) -> String {
        let (listener, hub) = (TcpListener::bind("127.0.0.1:0").unwrap(), self.clone());
        let url = format!("http://{}", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            listener.incoming().for_each(|connection| hub.answer(connection.unwrap(), storage_url.as_deref()));
        });
        url
    }

    fn answer(&self, mut connection: TcpStream, storage_url: Option<&str>) {
        let lines = BufReader::new(&connection).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
        let head = lines.collect::<Vec<_>>().join("\n");
        self.requests.lock().unwrap().push(head.clone());
        let (status, mut body) = self.route(&head, storage_url);
        let reply = format!("HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", body.len());
        let last_weights = ["/model.safetensors ", "3-of-00003.safetensors "].iter().any(|name| head.contains(name));
        let fault = if last_weights && storage_url.is_none() { self.fault } else { Fault::None };
        match fault {
            _ if head.starts_with("HEAD") => body.clear(),
            Fault::None => {}
            Fault::FlippedBit => body[5000] ^= 1,
            Fault::Cut | Fault::Stall => body.truncate(5000),
        }
        // A client that was killed has hung up.
        let _ = connection.write_all(&[reply.into_bytes(), body].concat());
        if fault == Fault::Stall {
            let _ = connection.read(&mut [0]);
        }
    }

    /// As on the hub, weights are redirected to the storage host, and small files to a path of its own.
    fn route(&self, head: &str, storage_url: Option<&str>) -> (String, Vec<u8>) {
        let refuse = |status: &str| (status.to_owned(), Vec::new());
        let sent_token = head.lines().find_map(|line| line.strip_prefix("authorization: Bearer "));
        if storage_url.is_some() && self.token.is_some() && sent_token != self.token {
            return refuse("401 Unauthorized");
        }
        let path: Vec<&str> = head.split(' ').nth(1).unwrap().split('/').collect();
        let (["", "owner", "name", "resolve", revision, name] | ["", "storage" | "cache", revision, name]) = path[..]
        else {
            return refuse("404 Not Found");
        };
        let (commit, folder) = match revision {
            "main" | COMMIT => (COMMIT, &self.folder),
            "v1" | "refs%2Fpr%2F1" | OLD_COMMIT => (OLD_COMMIT, &self.old_folder),
            _ => return refuse("404 Not Found"),
        };
        let file = match fs::read(folder.join(name)) {
            Ok(file) if file == b"down" => return refuse("503 Unavailable"),
            Ok(file) => file,
            Err(_) => return refuse("404 Not Found"),
        };
        let etag: String = Sha256::digest(&file).iter().map(|byte| format!("{byte:02x}")).collect();
        let names = format!("X-Repo-Commit: {commit}\r\nX-Linked-Etag: \"{etag}\"");
        match storage_url.filter(|_| path[1] == "owner") {
            Some(url) if name.ends_with(".safetensors") => {
                refuse(&format!("302 Found\r\nLocation: {url}/storage/{commit}/{name}\r\n{names}"))
            }
            Some(_) => refuse(&format!("307 Temporary Redirect\r\nLocation: /cache/{commit}/{name}")),
            None => (format!("200 OK\r\n{names}"), file),
        }
    }
}
