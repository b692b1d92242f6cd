//! The side of a survey that calls the driver.

mod host;
mod pair;

use std::collections::BTreeMap;
use std::error::Error;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{io, mem};

use boltmesh_base::Diagnostic;
use boltmesh_transport::cable::Memory;
use boltmesh_transport::verbs::sys::{
    CompletionQueue, Context, DEFAULT_LIBRARY, Domain, Library, QueuePair, Region, abi,
};

use crate::protocol::{Event, Reply, Request};
use crate::report::{Advertised, Device, Machine, Source};
use pair::Pair;

/// The most completions that a queue is assumed to hold.
const MAX_COMPLETIONS: usize = 4096;

type Emit<'a> = &'a mut dyn FnMut(Event);

/// Carries out requests. Give it a process of its own, since any of them may end that process.
pub struct Probe {
    path: Option<PathBuf>,
    library: Option<Arc<Library>>,
    held: Held,
}

/// Fields are released in the order that the device wants.
#[derive(Default)]
struct Held {
    pair: Option<Pair>,
    queue_pairs: Vec<QueuePair>,
    regions: Vec<Region>,
    /// By device, and whether it is that device's second.
    domains: BTreeMap<(String, bool), Arc<Domain>>,
    contexts: BTreeMap<String, Arc<Context>>,
}

impl Probe {
    /// A probe of the verbs library at `path`, or of the system's.
    pub fn new(path: Option<PathBuf>) -> Self {
        Self {
            path,
            library: None,
            held: Held::default(),
        }
    }

    /// Carries a request out. The last event is [`Event::Done`].
    pub fn serve(&mut self, request: Request, emit: Emit) {
        let result = self.perform(request, emit);
        emit(Event::Done(result));
    }

    fn perform(&mut self, request: Request, emit: Emit) -> Result<Reply, String> {
        match request {
            Request::Describe => self.describe(),
            Request::Regions {
                device,
                second_domain,
                bytes,
                access,
                most,
            } => {
                let domain = self.domain(&device, second_domain, emit)?;
                let register = || Ok(Region::new(&domain, &memory(bytes)?, access));
                collect(&mut self.held.regions, most, emit, register)
            }
            Request::QueuePairs {
                device,
                depth_frames,
                most,
            } => {
                let domain = self.domain(&device, false, emit)?;
                let completions = completions(&self.context(&device)?)?;
                let create = || Ok(QueuePair::new(&domain, &completions, depth_frames));
                collect(&mut self.held.queue_pairs, most, emit, create)
            }
            Request::Release => {
                self.held.queue_pairs.clear();
                self.held.regions.clear();
                Ok(Reply::Done)
            }
            Request::Domain { device, release } => {
                let domain = Domain::new(&self.context(&device)?);
                Ok(reply(domain.map(|domain| {
                    emit(Event::Domain(device));
                    if !release {
                        mem::forget(domain);
                    }
                })))
            }
            Request::Open {
                device,
                buffer_bytes,
                depth_frames,
                access,
            } => {
                let (context, domain) =
                    (self.context(&device)?, self.domain(&device, false, emit)?);
                let pair = Pair::new(context, domain, buffer_bytes, depth_frames, access)?;
                self.held.pair.insert(pair).describe()
            }
            Request::Connect {
                peer,
                early_receive,
            } => self.pair()?.connect(&peer, early_receive),
            Request::Receive {
                offset,
                bytes,
                seed,
            } => Ok(reply(self.pair()?.receive(offset, bytes, seed))),
            Request::Chain { sends, count } => {
                let posted = self.pair()?.chain(sends, count);
                posted.map(Reply::Posted).map_err(failed("posting a chain"))
            }
            Request::Send {
                bytes,
                seed,
                late_region,
            } => Ok(reply(self.pair()?.send(bytes, seed, late_region))),
            Request::Poll => self.pair()?.poll().map(Reply::Progress),
            Request::Close => {
                self.close();
                Ok(Reply::Done)
            }
            Request::Quit => {
                self.release_all();
                Ok(Reply::Done)
            }
        }
    }

    fn library(&mut self) -> Result<Arc<Library>, String> {
        if let Some(library) = &self.library {
            return Ok(library.clone());
        }
        let path = self.path.as_deref().unwrap_or(Path::new(DEFAULT_LIBRARY));
        let library = Library::load(path).map_err(|error| {
            let detail = error.source().map(|source| format!(": {source}"));
            let next = match self.path {
                Some(_) => {
                    "point BOLTMESH_VERBS_LIB at a verbs library, or unset it to use the system's"
                }
                None => {
                    "run this on a Mac with macOS 26.2 or later, or try it on the virtual \
                         device with `boltmesh limits -n 2 --link virtual`"
                }
            };
            let detail = detail.unwrap_or_default();
            let cause = format!("cannot load the verbs library: {error}{detail}");
            Diagnostic::new(cause, next).to_string()
        })?;
        Ok(self.library.insert(library).clone())
    }

    fn context(&mut self, device: &str) -> Result<Arc<Context>, String> {
        if !self.held.contexts.contains_key(device) {
            let opened = Context::open(&self.library()?, device).ok_or("the device has gone")?;
            let context = opened.map_err(failed("ibv_open_device"))?;
            self.held.contexts.insert(device.into(), context);
        }
        Ok(self.held.contexts[device].clone())
    }

    fn domain(&mut self, device: &str, second: bool, emit: Emit) -> Result<Arc<Domain>, String> {
        let key = (device.to_owned(), second);
        if !self.held.domains.contains_key(&key) {
            let context = self.context(device)?;
            if !is_up(&context) {
                return Err("the port has gone down".into());
            }
            let domain = Domain::new(&context).map_err(|error| {
                format!("no protection domain is free ({error}); other programs hold them, or they have leaked")
            })?;
            emit(Event::Domain(device.into()));
            self.held.domains.insert(key.clone(), domain);
        }
        Ok(self.held.domains[&key].clone())
    }

    fn pair(&mut self) -> Result<&mut Pair, String> {
        (self.held.pair.as_mut()).ok_or_else(|| "the queue pair went with its process".into())
    }

    fn describe(&mut self) -> Result<Reply, String> {
        let mut source = if self.path.is_some() {
            Source::Custom
        } else {
            Source::System
        };
        let mut devices = Vec::new();
        for name in self.library()?.device_names() {
            let mut device = Device {
                name,
                ..Device::default()
            };
            let attributes = self.context(&device.name).and_then(|context| {
                let limits = context.limits().map_err(failed("ibv_query_device"))?;
                Ok((limits, context.port().map_err(failed("ibv_query_port"))?))
            });
            match attributes {
                Ok((limits, port)) => {
                    let firmware = limits.fw_ver.map(u64::to_ne_bytes);
                    if firmware.as_flattened().starts_with(b"boltmesh-virtual") {
                        source = Source::Virtual;
                    }
                    device.active = port.state == abi::PORT_ACTIVE;
                    device.advertised = advertised(&limits, &port);
                }
                Err(why) => device.failure = Some(why),
            }
            devices.push(device);
        }
        Ok(Reply::Machine(Box::new(Machine {
            system: host::system(),
            source,
            devices,
            regions: None,
            queue_pairs: None,
            trials: Vec::new(),
            hung: false,
        })))
    }

    /// Destroying a queue pair that is busy, or whose cable is lost, can hang a Mac's kernel.
    fn close(&mut self) {
        if let Some(pair) = self.held.pair.take()
            && !pair.is_releasable()
        {
            mem::forget(pair);
        }
    }

    fn release_all(&mut self) {
        self.close();
        let held = mem::take(&mut self.held);
        if !held
            .domains
            .keys()
            .all(|(device, _)| is_up(&held.contexts[device]))
        {
            mem::forget(held);
        }
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        self.release_all();
    }
}

/// Makes objects until there are `most` more or the driver refuses. The outer error is our own.
fn collect<T>(
    kept: &mut Vec<T>,
    most: usize,
    emit: Emit,
    mut make: impl FnMut() -> Result<io::Result<T>, String>,
) -> Result<Reply, String> {
    emit(Event::Granted(0));
    for count in 1..=most {
        match make()? {
            Ok(object) => kept.push(object),
            Err(error) => return Ok(reply(Err(error))),
        }
        emit(Event::Granted(count));
    }
    Ok(Reply::Done)
}

fn advertised(limits: &abi::DeviceAttr, port: &abi::PortAttr) -> Advertised {
    let count = |stated: i32| stated.max(0) as usize;
    Advertised {
        max_mr: count(limits.max_mr),
        max_mr_size: limits.max_mr_size,
        max_qp: count(limits.max_qp),
        max_qp_wr: count(limits.max_qp_wr),
        max_pd: count(limits.max_pd),
        max_msg_sz: port.max_msg_sz as usize,
    }
}

fn completions(context: &Arc<Context>) -> Result<Arc<CompletionQueue>, String> {
    let entries = match context
        .limits()
        .map_err(failed("ibv_query_device"))?
        .max_cqe
    {
        stated @ 1.. => MAX_COMPLETIONS.min(stated as usize),
        _ => MAX_COMPLETIONS,
    };
    CompletionQueue::new(context, entries).map_err(failed("ibv_create_cq"))
}

fn memory(bytes: usize) -> Result<Arc<Memory>, String> {
    Memory::new(bytes).map(Arc::new).map_err(failed("mmap"))
}

fn is_up(context: &Context) -> bool {
    context
        .port()
        .is_ok_and(|port| port.state == abi::PORT_ACTIVE)
}

fn reply(result: io::Result<()>) -> Reply {
    result.map_or_else(|error| Reply::Refused(error.to_string()), |()| Reply::Done)
}

fn failed(call: &str) -> impl Fn(io::Error) -> String {
    move |error| format!("{call} failed: {error}")
}
