//! An export behind a web server that compresses it.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;

use flate2::Compression;
use flate2::write::GzEncoder;

use super::fixture_sets;
use super::fixtures::copy_of;

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn requested_path(connection: &TcpStream) -> Option<String> {
    let lines = BufReader::new(connection).lines().map(Result::unwrap);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    Some(head.first()?.split(' ').nth(1)?[1..].into())
}

/// Audits a recorded export whose files pass through `encode`, and returns what the command printed.
#[track_caller]
fn audit(code: i32, encoding: &str, encode: impl Fn(&str, Vec<u8>) -> Vec<u8> + Sync) -> String {
    let machine = copy_of(&fixture_sets()[0]);
    let export = machine.path("export");
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let serve = || {
        for connection in listener.incoming() {
            let mut connection = connection.unwrap();
            // A connection without a request ends the server.
            let Some(path) = requested_path(&connection) else { return };
            let (status, body) = match fs::read(export.join(&path)) {
                Ok(file) => (200, encode(&path, file)),
                Err(_) => (404, Vec::new()),
            };
            let fields = format!("Content-Encoding: {encoding}\r\nContent-Length: {}\r\nConnection: close", body.len());
            // An audit hangs up on a file that is too long.
            _ = connection.write_all(&[format!("HTTP/1.1 {status} \r\n{fields}\r\n\r\n").as_bytes(), &body].concat());
        }
    };
    let mut command = machine.command(&format!("audit http://{address} --trust trust"));
    let output = thread::scope(|scope| {
        scope.spawn(serve);
        let output = command.output();
        drop(TcpStream::connect(address));
        output.unwrap()
    });
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_eq!(output.status.code(), Some(code), "{printed}");
    printed
}

#[test]
fn a_sound_log_that_is_served_with_gzip_is_valid() {
    assert!(audit(0, "gzip", |_, file| gzip(&file)).contains("is valid"));
}

#[test]
fn what_cannot_be_inflated_is_not_called_tampering() {
    assert!(audit(1, "br", |_, file| file).contains("Content-Encoding br"));
    let without_last_byte = |path: &str, file: Vec<u8>| {
        let mut body = gzip(&file);
        if path.starts_with("envelopes") {
            body.pop();
        }
        body
    };
    assert!(audit(1, "gzip", without_last_byte).contains("cannot read envelopes"));
}

#[test]
fn a_file_is_inflated_only_up_to_its_bound() {
    // 4 GiB of zeros.
    let huge = gzip(&vec![0; 1 << 20]).repeat(4096);
    let encode = |path: &str, file: Vec<u8>| if path.starts_with("tile/0") { huge.clone() } else { gzip(&file) };
    assert!(audit(1, "gzip", encode).contains("is longer than"));
}
