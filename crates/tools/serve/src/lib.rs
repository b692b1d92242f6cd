//! `boltmesh serve`: keeps a model served, through failures. Internal to boltmesh.
//!
//! The `front` speaks HTTP and puts each request among the `requests`. The `supervisor` chooses the
//! `macs`, and starts one `engine` after another on them: a job whose ranks run `mlx_lm.server`.
#![allow(missing_docs, reason = "only the command uses these")]

mod access;
mod cables;
mod engine;
mod front;
pub mod health;
mod log;
mod macs;
mod metrics;
mod options;
mod output;
mod protocol;
mod requests;
mod service;
mod shortcut;
mod state;
pub mod status;
mod supervisor;

use std::net::{SocketAddr, TcpListener};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use boltmesh_base::Diagnostic;
use boltmesh_launch::launcher::stop_signal;
use boltmesh_launch::registry::{Kind, Record, Registration};

use self::log::Log;
pub use self::options::Args;
use self::options::Settings;
use self::state::Server;

/// How often time limits and signals are looked at.
const TICK: Duration = Duration::from_millis(100);

pub fn run(args: Args) -> Result<ExitCode> {
    if args.uninstall {
        return service::uninstall(args.port, args.dry_run);
    }
    if args.install {
        let (dry_run, log) = (args.dry_run, args.log.clone());
        return service::install(&args.resolve()?, log.as_deref(), dry_run);
    }
    let log = Arc::new(Log::open(args.log.as_deref())?);
    let served = args.resolve().and_then(|settings| serve(settings, &log));
    log.flush();
    served.inspect_err(|error| log.keep(format_args!("error: {error:#}")))
}

fn serve(settings: Settings, log: &Arc<Log>) -> Result<ExitCode> {
    let listener = listen(settings.address)?;
    let address = listener.local_addr()?;
    let signal = stop_signal()?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let server = Arc::new(Server::new(
        Settings {
            address,
            ..settings
        },
        log.clone(),
        runtime.handle().clone(),
    ));
    let _registration = register(&server).inspect_err(|error| {
        log.say(format_args!(
            "warning: boltmesh status will not find this server: {error:#}"
        ));
    });
    runtime.block_on(async {
        let listener = tokio::net::TcpListener::from_std(listener)?;
        tokio::spawn(front::accept(listener, server.clone()));
        let supervised = server.clone();
        let supervisor = std::thread::spawn(move || supervisor::run(&supervised));
        // With no job to end, a signal does not wait for a Mac that is slow to answer.
        while !supervisor.is_finished() && (signal().is_none() || server.stop()) {
            server.state().requests.expire(server.settings.wait);
            tokio::time::sleep(TICK).await;
        }
        server.stop();
        // The last errors are still on their way to the clients.
        tokio::time::sleep(TICK).await;
        if let Some(code) = signal() {
            log.say("stopped");
            return Ok(code.into());
        }
        let error = supervisor
            .join()
            .map_err(|_| anyhow!("the supervisor has panicked"))?;
        if !server.settings.is_service {
            return Err(error);
        }
        // launchd would start it again after any other code.
        log.say(format_args!("error: {error:#}"));
        Ok(ExitCode::SUCCESS)
    })
}

fn listen(address: SocketAddr) -> Result<TcpListener> {
    let listener = TcpListener::bind(address).map_err(|error| {
        let next = match error.kind() {
            std::io::ErrorKind::AddrNotAvailable => {
                "give one of this Mac's own addresses as --host"
            }
            _ => "give another --port, or stop the program that has this one",
        };
        Diagnostic::new(format!("cannot listen at {address}: {error}"), next)
    })?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

fn register(server: &Server) -> Result<Registration> {
    let settings = &server.settings;
    let (address, key) = (settings.own_address().to_string(), settings.key.clone());
    let ranks = settings.cluster.hosts.len();
    let record = Record::new(
        "boltmesh serve".into(),
        ranks,
        address,
        key.unwrap_or_default(),
    );
    record.register(Kind::Server)
}
