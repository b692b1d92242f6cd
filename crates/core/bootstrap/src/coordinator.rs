//! The address at which rank 0 listens: finding it, listening on it, calling it.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};
use std::{fmt, sync::mpsc, thread};

use crate::acceptor::Acceptor;
use crate::handshake::{Call, Failure, Key, WIRE_VERSION};
use crate::message::{Reply, Request, plain};
use crate::wire::{self, Wire};
use crate::{BootstrapError, system};

/// For one address, before the next is tried. It allows for one lost SYN.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);
/// The time that an attempt gets even when the deadline is nearer.
const LAST_CHANCE: Duration = Duration::from_millis(250);
/// Time for the user to answer macOS's question about the local network.
const PRIVACY_TIMEOUT: Duration = Duration::from_secs(20);

/// Makes a request, given the connection that it will go on.
type MakeRequest<'a> = dyn FnMut(&TcpStream) -> io::Result<Request> + 'a;

pub struct Coordinator {
    name: String,
    addresses: Vec<SocketAddr>,
    pub key: Key,
    /// This process, as errors name it.
    who: String,
}

impl fmt::Display for Coordinator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

/// The resolver has no time-out of its own, so names are looked up on a thread that can be left.
fn resolve(name: &str, deadline: Instant) -> io::Result<Vec<SocketAddr>> {
    if let Ok(address) = name.parse() {
        return Ok(vec![address]);
    }
    let (name, (sender, receiver)) = (name.to_owned(), mpsc::channel());
    thread::Builder::new().spawn(move || sender.send(name.to_socket_addrs()))?;
    let found = receiver.recv_timeout(deadline.saturating_duration_since(Instant::now()));
    let mut addresses = Vec::new();
    for address in found.map_err(|_| io::Error::other("the look-up timed out"))?? {
        if !addresses.contains(&address) {
            addresses.push(address);
        }
    }
    Ok(addresses)
}

impl Coordinator {
    pub fn find(
        name: &str,
        secret: Option<&[u8]>,
        who: String,
        deadline: Instant,
    ) -> Result<Self, BootstrapError> {
        let found = resolve(name, deadline).and_then(|addresses| match addresses.first() {
            Some(address) if address.port() != 0 => Ok(addresses),
            Some(_) => Err(io::Error::other("port 0 cannot be called")),
            None => Err(io::Error::other("it has no address")),
        });
        let name = plain(name, 300);
        let addresses = found.map_err(|error| {
            let cause = format!("{who} cannot use the coordinator address '{name}': {error}");
            let next = "give rank 0's address and a free port, as in 127.0.0.1:32323";
            BootstrapError::new(None, cause, next)
        })?;
        Ok(Self {
            name,
            addresses,
            key: Key::new(secret),
            who,
        })
    }

    /// Listens on each of the addresses that belongs to this machine.
    pub fn listen(&self) -> io::Result<Acceptor> {
        let (mut listeners, mut last_error) = (Vec::new(), None);
        for &address in &self.addresses {
            match system::listen(address) {
                Ok(listener) => listeners.push(listener),
                Err(error) if error.kind() == ErrorKind::AddrInUse => return Err(error),
                Err(error) => last_error = Some(error),
            }
        }
        match last_error {
            Some(error) if listeners.is_empty() => Err(error),
            _ => Ok(Acceptor::new(listeners, self.key)),
        }
    }

    pub fn explain_listening(&self, error: &io::Error, host: &str) -> BootstrapError {
        let (why, next) = match error.kind() {
            ErrorKind::AddrInUse => {
                let port = self.addresses[0].port();
                let next = format!("choose another port, or find its owner: lsof -i :{port}");
                ("the port is in use by another program or job".into(), next)
            }
            ErrorKind::AddrNotAvailable => (
                "that is not an address of its machine".into(),
                "give an address of the machine that runs rank 0, or start rank 0 there".into(),
            ),
            _ => (
                error.to_string(),
                "choose one of its addresses, and a port from 1024 up".into(),
            ),
        };
        let cause = format!("rank 0 ({host}) cannot listen at {self}: {why}");
        BootstrapError::new(0, cause, &next)
    }

    /// Calls each address in turn, until one connects.
    pub fn call(
        &self,
        deadline: Instant,
        request: &mut MakeRequest<'_>,
    ) -> Result<(Wire, Reply), Failure> {
        let left = || deadline.saturating_duration_since(Instant::now());
        let mut connected = Err(ErrorKind::NotFound.into());
        for &address in &self.addresses {
            connected = connected.or_else(|_: io::Error| {
                system::connect(address, left().clamp(LAST_CHANCE, CONNECT_TIMEOUT))
            });
        }
        let stream = connected?;
        let request = request(&stream)?;
        let mut call = Call::start(Wire::new(stream)?, self.key, &request)?;
        let deadline = deadline.max(Instant::now() + LAST_CHANCE);
        loop {
            if let Some(reply) = call.step()? {
                return Ok((call.wire, reply));
            }
            if Instant::now() >= deadline {
                let why = "something listens there, but does not answer";
                return Err(io::Error::new(ErrorKind::TimedOut, why).into());
            }
            wire::wait(vec![call.wire.interest()], Some(deadline));
        }
    }

    /// Calls until something answers: often at first, for ranks that were started together.
    pub fn call_until(
        &self,
        deadline: Instant,
        mut request: impl FnMut(&TcpStream) -> io::Result<Request>,
    ) -> Result<(Wire, Reply), Failure> {
        let start = Instant::now();
        loop {
            match self.call(deadline, &mut request) {
                Err(Failure::Io(error))
                    if Instant::now() < deadline
                        && !(denied_by_macos(&error) && start.elapsed() > PRIVACY_TIMEOUT) =>
                {
                    let pause_ms = (start.elapsed().as_millis() / 16).clamp(1, 100);
                    thread::sleep(Duration::from_millis(pause_ms as u64));
                }
                outcome => return outcome,
            }
        }
    }

    /// Says why a call failed.
    pub fn explain(&self, failure: Failure) -> BootstrapError {
        let who = &self.who;
        match failure {
            Failure::Io(error) if error.kind() == ErrorKind::ConnectionRefused => {
                BootstrapError::new(
                    0,
                    format!(
                        "rank 0 did not arrive in time: {who} found nothing listening at {self}"
                    ),
                    "see whether rank 0 started, and whether it has the same coordinator address",
                )
            }
            Failure::Io(error) => BootstrapError::new(
                0,
                format!("{who} cannot reach rank 0 at {self}: {error}"),
                if denied_by_macos(&error) {
                    "if ping reaches that address, macOS is denying access to the local network: \
                     allow the terminal or program that starts the job in System Settings > \
                     Privacy & Security > Local Network"
                } else {
                    "check the address, that rank 0 is running, and the firewall of its machine"
                },
            ),
            Failure::Stranger => BootstrapError::new(
                None,
                format!("{who} expected rank 0 at {self}, but another program answers there"),
                "choose a coordinator port that is not in use",
            ),
            Failure::Version(theirs) => BootstrapError::new(
                None,
                format!(
                    "{who} and rank 0 at {self} run different versions of boltmesh \
                     (wire versions {WIRE_VERSION} and {theirs})"
                ),
                "install the same boltmesh on every Mac",
            ),
            Failure::Secret => BootstrapError::new(
                None,
                format!("{who} does not have the same secret as rank 0 at {self}"),
                "use one secret for the whole job, and check that no other job has that port",
            ),
        }
    }
}

/// Local Network privacy shows as errno 65, "No route to host".
fn denied_by_macos(error: &io::Error) -> bool {
    cfg!(any(target_os = "macos", test)) && error.kind() == ErrorKind::HostUnreachable
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(name: &str) -> Coordinator {
        Coordinator::find(name, None, "rank 1".into(), Instant::now()).unwrap()
    }

    #[test]
    fn no_route_to_host_points_to_local_network_privacy() {
        let error = io::Error::from(rustix::io::Errno::HOSTUNREACH);
        let error = at("127.0.0.1:9").explain(error.into());
        assert!(error.diagnostic.next.contains("Local Network"), "{error}");
    }

    #[test]
    fn another_machines_address_is_named_as_such() {
        let error = io::Error::from(rustix::io::Errno::ADDRNOTAVAIL);
        let error = at("127.0.0.1:9").explain_listening(&error, "studio");
        let cause = error.diagnostic.cause;
        assert!(cause.contains("not an address of its machine"));
    }
}
