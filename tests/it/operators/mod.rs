//! Tokens, TLS, limits, logs and metrics.

mod access;
mod limits;
mod users;
mod watching;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use serde_json::Value;

#[cfg(feature = "cluster")]
pub(crate) use self::access::make_certificate;
use crate::support::{Service, gemm};

fn small_job() -> String {
    gemm("int8", 2, 2, 2).to_string()
}

/// Sends `METHOD PATH`, and returns the status and any JSON of the answer.
fn call(service: &Service, target: &str, headers: &[(&str, &str)], body: &str) -> (u16, Value) {
    let (method, path) = target.split_once(' ').unwrap();
    let mut request = ureq::http::Request::builder().method(method).uri(format!("{}{path}", service.url));
    for &(name, value) in headers {
        request = request.header(name, value);
    }
    let mut response = match method {
        "POST" => service.agent.run(request.body(body).unwrap()).unwrap(),
        _ => service.agent.run(request.body(()).unwrap()).unwrap(),
    };
    let body = response.body_mut().read_to_vec().unwrap();
    (response.status().as_u16(), serde_json::from_slice(&body).unwrap_or_default())
}

/// The value of one series, such as `name{label="value"}`.
fn metric(service: &Service, series: &str) -> Option<f64> {
    let text = String::from_utf8(service.get("/metrics").1).unwrap();
    text.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
}

/// A client that sends and reads only when told to.
struct RawClient(BufReader<TcpStream>);

impl RawClient {
    fn connect(service: &Service) -> Self {
        Self(BufReader::new(TcpStream::connect(service.url.split_once("://").unwrap().1).unwrap()))
    }

    /// Sends the head of a request to `METHOD PATH`.
    fn begin(service: &Service, target: &str, headers: &str) -> Self {
        let mut client = Self::connect(service);
        client.send(format!("{target} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n\r\n"));
        client
    }

    fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.get_mut().write_all(bytes.as_ref()).unwrap();
    }

    /// Reads the head of the next answer.
    fn status(&mut self) -> u16 {
        let head: Vec<_> = (&mut self.0).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        head[0].split(' ').nth(1).unwrap().parse().unwrap()
    }

    /// Waits until the service closes the connection, and counts what came before that.
    fn bytes_until_closed(mut self) -> usize {
        let mut rest = Vec::new();
        let _ = self.0.read_to_end(&mut rest);
        rest.len()
    }
}
