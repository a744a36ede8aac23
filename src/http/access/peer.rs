//! Which user of this machine is at the other end of a loopback connection. Linux knows who owns each socket.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr};

use rustix::net::{AddressFamily, SocketFlags, SocketType, netlink, socket_with};
use tokio::net::TcpStream;

/// `ESTABLISHED`, and the two `FIN_WAIT` states of a client that has only stopped sending.
const CONNECTED_STATES: [u8; 3] = [1, 4, 5];
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const NLM_F_REQUEST: u16 = 1;
const IPPROTO_TCP: u8 = 6;
const LOOPBACK_INTERFACE: u32 = 1;

/// What the kernel says of one TCP socket.
#[derive(Debug, PartialEq, Eq)]
struct SocketInfo {
    state: u8,
    uid: u32,
    inode: u64,
}

impl SocketInfo {
    /// A socket that its process has closed has no inode, and the kernel then reports uid 0, which is root's.
    fn owner(&self) -> Option<u32> {
        (self.inode != 0 && CONNECTED_STATES.contains(&self.state)).then_some(self.uid)
    }
}

/// The user who opened the other end of an accepted connection.
pub(in crate::http) fn peer_uid(socket: &TcpStream) -> io::Result<u32> {
    let ours = canonical(socket.local_addr()?);
    let theirs = canonical(socket.peer_addr()?);
    // Sandboxes often lack sock_diag. The tables are everywhere, but take longer the more sockets there are.
    let entry = ask_sock_diag(theirs, ours).or_else(|_| search_tables(theirs, ours))?;
    // This fails after a reset, when the addresses may have passed to another user's connection.
    socket.peer_addr()?;
    entry.owner().ok_or_else(|| io::Error::other("its other end is closed"))
}

fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

/// Looks up one socket by its addresses. The layouts are those of sock_diag(7).
fn ask_sock_diag(local: SocketAddr, remote: SocketAddr) -> io::Result<SocketInfo> {
    let padded = |address: SocketAddr| match address.ip() {
        IpAddr::V4(ip) => (u128::from(ip.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(ip) => ip.octets(),
    };
    let family = if local.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let request: [&[u8]; _] = [
        // nlmsghdr: length, type, flags, and no sequence number or port.
        &72u32.to_ne_bytes(),
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &NLM_F_REQUEST.to_ne_bytes(),
        &[0; 8],
        // inet_diag_req_v2: family, protocol, no extensions, and any state.
        &[family.as_raw() as u8, IPPROTO_TCP, 0, 0],
        &[0xFF; 4],
        // inet_diag_sockid: ports, addresses, interface, and no cookie.
        &local.port().to_be_bytes(),
        &remote.port().to_be_bytes(),
        &padded(local),
        &padded(remote),
        &LOOPBACK_INTERFACE.to_ne_bytes(),
        &[0xFF; 8],
    ];
    let mut kernel = open_sock_diag()?;
    kernel.write_all(&request.concat())?;
    // An nlmsghdr and an inet_diag_msg. The attributes after them are dropped.
    let mut reply = [0; 88];
    if kernel.read(&mut reply)? < reply.len() || reply[4..6] != SOCK_DIAG_BY_FAMILY.to_ne_bytes() {
        return Err(io::ErrorKind::NotFound.into());
    }
    let word = |at: usize| u32::from_ne_bytes(std::array::from_fn(|index| reply[at + index]));
    Ok(SocketInfo { state: reply[17], uid: word(80), inode: word(84).into() })
}

/// The kernel answers during the write, so a read never has to wait.
fn open_sock_diag() -> io::Result<File> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(socket_with(AddressFamily::NETLINK, SocketType::DGRAM, flags, Some(netlink::SOCK_DIAG))?.into())
}

/// An IPv6 socket can reach an IPv4 address, so both tables may hold it.
fn search_tables(local: SocketAddr, remote: SocketAddr) -> io::Result<SocketInfo> {
    for path in ["/proc/self/net/tcp", "/proc/self/net/tcp6"] {
        let table = fs::read_to_string(path).unwrap_or_default();
        if let Some(entry) = table.lines().find_map(|row| read_row(row, local, remote)) {
            return Ok(entry);
        }
    }
    Err(io::Error::other("the kernel lists no socket for its other end"))
}

/// The entry in a row of those tables, if it has these addresses.
fn read_row(row: &str, local: SocketAddr, remote: SocketAddr) -> Option<SocketInfo> {
    let columns: Vec<&str> = row.split_whitespace().collect();
    let [_, row_local, row_remote, state, _, _, _, uid, _, inode, ..] = columns[..] else { return None };
    if read_address(row_local)? != local || read_address(row_remote)? != remote {
        return None;
    }
    Some(SocketInfo { state: u8::from_str_radix(state, 16).ok()?, uid: uid.parse().ok()?, inode: inode.parse().ok()? })
}

/// Such as `0100007F:1EC6`: the address as 32-bit words in the machine's byte order, and the port.
fn read_address(text: &str) -> Option<SocketAddr> {
    let (ip, port) = text.split_once(':')?;
    let words = hex::decode(ip).ok()?;
    let bytes: Vec<u8> = words.as_chunks().0.iter().flat_map(|&word| u32::from_be_bytes(word).to_ne_bytes()).collect();
    let ip = <[u8; 4]>::try_from(&*bytes).map(IpAddr::from).or(<[u8; 16]>::try_from(&*bytes).map(IpAddr::from));
    Some(SocketAddr::new(ip.ok()?.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use std::net::{Shutdown, TcpListener, TcpStream};
    use std::os::unix::fs::MetadataExt;

    use super::*;

    type Lookup = fn(SocketAddr, SocketAddr) -> io::Result<SocketInfo>;

    #[test]
    fn only_a_socket_that_is_open_and_connected_has_an_owner() {
        let own_uid = tempfile::tempfile().unwrap().metadata().unwrap().uid();
        let mut lookups: Vec<Lookup> = vec![search_tables];
        if open_sock_diag().is_ok() {
            lookups.push(ask_sock_diag);
        }
        let ways = [("127.0.0.1", "127.0.0.1"), ("127.0.0.1", "::ffff:127.0.0.1"), ("::1", "::1")];
        let has_ipv6 = TcpListener::bind("[::1]:0").is_ok();
        for (listen_on, connect_to) in ways.into_iter().take(if has_ipv6 { 3 } else { 1 }) {
            for lookup in &lookups {
                let owner = |local, remote| lookup(local, remote).ok().and_then(|entry| entry.owner());
                let listener = TcpListener::bind((listen_on, 0)).unwrap();
                let ours = listener.local_addr().unwrap();
                let client = TcpStream::connect((connect_to, ours.port())).unwrap();
                let (_accepted, theirs) = listener.accept().unwrap();
                assert_eq!(owner(theirs, ours), Some(own_uid), "{connect_to}");
                assert_eq!(owner(ours, SocketAddr::new(ours.ip(), 1)), None, "a listener is nobody's other end");
                client.shutdown(Shutdown::Write).unwrap();
                assert_eq!(owner(theirs, ours), Some(own_uid), "{connect_to}");
                drop(client);
                assert_eq!(owner(theirs, ours), None, "{connect_to}");
            }
        }
    }
}
