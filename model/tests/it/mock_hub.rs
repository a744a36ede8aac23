//! A stand-in for the hub and its storage host, on two loopback ports.

use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, mpsc};

use serde_json::json;
use sha2::{Digest, Sha256};

pub(crate) const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
pub(crate) const OLD_COMMIT: &str = "fedcba9876543210fedcba9876543210fedcba98";
pub(crate) const CUT_BYTES: usize = 5000;
pub(crate) const UNAVAILABLE: &str = "503 Unavailable\r\nRetry-After: 0";

/// What happens to the last file of weights on its way.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Fault {
    #[default]
    None,
    FlippedBit,
    /// Each response ends after [`CUT_BYTES`].
    Cut,
    /// The same, on a server that takes no ranges.
    CutWithoutRanges,
    /// A response from the start stops after [`CUT_BYTES`], until the client goes away.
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
    /// Puts `main` at [`OLD_COMMIT`].
    pub(crate) is_behind: bool,
    /// Lists a revision's files at `/api/models`.
    pub(crate) lists_files: bool,
    /// A text, and the status and headers that the next request with that text gets instead. Each is used once.
    pub(crate) injected_errors: Arc<Mutex<Vec<(&'static str, &'static str)>>>,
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

    /// A SOCKS5 proxy to ports on 127.0.0.1. Returns its address, and the port of each connection.
    #[allow(dead_code, reason = "a proxy is named in the environment, so only the binary's tests can use one")]
    pub(crate) fn serve_socks() -> (String, mpsc::Receiver<u16>) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (sender, ports) = mpsc::channel();
        let url = format!("socks5://{}", listener.local_addr().unwrap());
        let relay = move |mut client: TcpStream| {
            let mut greeting = [0; 3];
            let mut request = [0; 10];
            client.read_exact(&mut greeting)?;
            client.write_all(&[5, 0])?;
            client.read_exact(&mut request)?;
            let port = u16::from_be_bytes([request[8], request[9]]);
            sender.send(port).unwrap();
            let mut server = TcpStream::connect(("127.0.0.1", port))?;
            client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])?;
            let mut from_client = client.try_clone()?;
            let mut to_server = server.try_clone()?;
            std::thread::spawn(move || io::copy(&mut from_client, &mut to_server));
            io::copy(&mut server, &mut client)
        };
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let _ = relay(client);
            }
        });
        (url, ports)
    }

    pub(crate) fn requests_with(&self, text: &str) -> Vec<String> {
        self.requests.lock().unwrap().iter().filter(|head| head.contains(text)).cloned().collect()
    }

    /// The hub knows the address of its storage; the storage host needs none.
    fn listen(&self, storage_url: Option<String>) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub = self.clone();
        let url = format!("http://{}", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            for connection in listener.incoming() {
                hub.answer(connection.unwrap(), storage_url.as_deref());
            }
        });
        url
    }

    fn answer(&self, mut connection: TcpStream, storage_url: Option<&str>) {
        let lines = BufReader::new(&connection).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
        let head = lines.collect::<Vec<_>>().join("\n");
        self.requests.lock().unwrap().push(head.clone());
        let injected = self.injected_errors.lock().unwrap().extract_if(.., |(text, _)| head.contains(*text)).next();
        let (mut status, mut body) =
            injected.map_or_else(|| self.route(&head, storage_url), |(_, status)| (status.into(), Vec::new()));
        let last_weights =
            ["/model.safetensors ", "3-of-00003.safetensors ", ".gguf "].iter().any(|name| head.contains(name));
        let fault = if last_weights && storage_url.is_none() { self.fault } else { Fault::None };
        let range = head.lines().find_map(|line| line.strip_prefix("range: bytes=")?.strip_suffix('-')?.parse().ok());
        if let Some(first) = range
            && status.starts_with("200")
            && fault != Fault::CutWithoutRanges
        {
            status = if first < body.len() {
                format!("206 Partial\r\nContent-Range: bytes {first}-{}/{}", body.len() - 1, body.len())
            } else {
                "416 Range Not Satisfiable".into()
            };
            body.drain(..body.len().min(first));
        }
        let fault = if fault == Fault::Stall && range.is_some() { Fault::None } else { fault };
        let reply = format!("HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", body.len());
        match fault {
            _ if head.starts_with("HEAD") => body.clear(),
            Fault::None => {}
            Fault::FlippedBit => body[CUT_BYTES] ^= 1,
            Fault::Cut | Fault::CutWithoutRanges | Fault::Stall => body.truncate(CUT_BYTES),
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
        let (revision, name) = match path[..] {
            ["", "api", "models", "owner", "name", "revision", revision] if self.lists_files => {
                (revision, String::new())
            }
            ["", "owner", "name", "resolve", revision, ref name @ ..]
            | ["", "storage" | "cache", revision, ref name @ ..] => (revision, name.join("/")),
            _ => return refuse("404 Not Found"),
        };
        let (commit, folder) = match revision {
            "main" if self.is_behind => (OLD_COMMIT, &self.old_folder),
            "main" | COMMIT => (COMMIT, &self.folder),
            "v1" | "refs%2Fpr%2F1" | OLD_COMMIT => (OLD_COMMIT, &self.old_folder),
            _ => return refuse("404 Not Found\r\nX-Error-Code: RevisionNotFound"),
        };
        if path[1] == "api" {
            let siblings: Vec<_> = files_under(folder).iter().map(|name| json!({"rfilename": name})).collect();
            return ("200 OK".into(), json!({"sha": commit, "siblings": siblings}).to_string().into());
        }
        let file = match fs::read(folder.join(&name)) {
            Ok(file) if file == b"down" => return refuse(UNAVAILABLE),
            Ok(file) => file,
            Err(_) => return refuse("404 Not Found\r\nX-Error-Code: EntryNotFound"),
        };
        let etag: String = Sha256::digest(&file).iter().map(|byte| format!("{byte:02x}")).collect();
        let names = format!("X-Repo-Commit: {commit}\r\nX-Linked-Etag: \"{etag}\"");
        match storage_url {
            Some(url) if path[1] == "owner" && (name.ends_with(".safetensors") || name.ends_with(".gguf")) => {
                refuse(&format!("302 Found\r\nLocation: {url}/storage/{commit}/{name}\r\n{names}"))
            }
            Some(_) if path[1] == "owner" => {
                refuse(&format!("307 Temporary Redirect\r\nLocation: /cache/{commit}/{name}"))
            }
            _ => (format!("200 OK\r\n{names}"), file),
        }
    }
}

/// The paths of the files in a folder and its subfolders, from that folder.
fn files_under(folder: &Path) -> Vec<PathBuf> {
    let within = |name: PathBuf| {
        let path = folder.join(&name);
        if path.is_dir() { files_under(&path).iter().map(|file| name.join(file)).collect() } else { vec![name] }
    };
    fs::read_dir(folder).unwrap().flat_map(|entry| within(entry.unwrap().file_name().into())).collect()
}
