//! The flags of `serve`, and what they come to.

use std::ffi::OsString;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use boltmesh_base::Diagnostic;
use boltmesh_launch::launcher::Job;
use boltmesh_launch::options::{Cluster, RankOptions, positive_seconds, up_to};
use boltmesh_launch::program::ProgramOptions;
use boltmesh_launch::python::Python;
use boltmesh_launch::split::SplitOptions;
use boltmesh_launch::sync::SyncOptions;
use boltmesh_output::files::read_bounded;
use boltmesh_output::usage;

pub const KEY_VARIABLE: &str = "BOLTMESH_API_KEY";
const ENGINE: &str = "from _boltmesh_shard.engine import main; main()";

const EXAMPLES: &str = "Examples:
  boltmesh serve --hostfile hosts.json --model mlx-community/Qwen3-32B-4bit --context 32k
  boltmesh serve --hostfile hosts.json --model MODEL --host 0.0.0.0 --api-key-file key.txt
  boltmesh serve --hostfile hosts.json --model MODEL --install --dry-run
  boltmesh serve -n 3 --link virtual --model MODEL -- --temp 0.7";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
#[command(group = clap::ArgGroup::new("service").args(["install", "uninstall"]))]
pub struct Args {
    /// A Hugging Face name, or a folder; one Mac's copy is enough
    #[arg(long, value_name = "NAME", required_unless_present = "uninstall",
        value_parser = clap::builder::NonEmptyStringValueParser::new())]
    model: Option<String>,
    /// The port to listen on
    #[arg(long, default_value_t = 8080)]
    pub(crate) port: u16,
    /// The address to listen on; any but loopback needs an API key
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1", value_parser = address)]
    host: IpAddr,
    /// A file with the key that clients must give [default: the value of BOLTMESH_API_KEY]
    #[arg(long, value_name = "FILE")]
    api_key_file: Option<PathBuf>,
    #[command(flatten)]
    python: Python,
    #[command(flatten)]
    program: ProgramOptions,
    /// Taken as `run` takes it, though the log always gives each line's rank
    #[arg(long = "prefix", hide = true)]
    _prefix: bool,
    /// The most requests that may run or wait at once
    #[arg(long, value_name = "N", default_value = "32", value_parser = up_to(1024))]
    queue: usize,
    /// The largest request, in MiB
    #[arg(long, value_name = "MIB", default_value = "32", value_parser = up_to(1024))]
    max_request: usize,
    /// Seconds that a request waits for the model to load
    #[arg(long, value_name = "SECONDS", default_value = "300", value_parser = positive_seconds)]
    wait: Duration,
    /// Seconds without progress before the ranks are restarted; a prefill gets more
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = positive_seconds)]
    stall_timeout: Duration,
    /// Seconds to wait for a Mac before going on without it, and to be idle before taking it back
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = positive_seconds)]
    mac_timeout: Duration,
    /// Raise each Mac's wired limit to the one that serve suggests, with sudo
    #[arg(long)]
    set_wired_limit: bool,
    /// Write the log here, and keep at most 20 MiB of it [default: standard error]
    #[arg(long, value_name = "FILE")]
    pub(crate) log: Option<PathBuf>,
    /// Install this command as a launchd service, which starts with this Mac
    #[arg(long)]
    pub(crate) install: bool,
    /// Stop and remove the service on --port
    #[arg(long)]
    pub(crate) uninstall: bool,
    /// Show what --install or --uninstall would do, and change nothing
    #[arg(long, requires = "service")]
    pub(crate) dry_run: bool,
    /// Given by the service that --install writes
    #[arg(long, hide = true)]
    as_service: bool,
    /// Flags for mlx_lm.server
    #[arg(last = true, value_name = "FLAG")]
    flags: Vec<String>,
    #[command(flatten)]
    ranks: RankOptions,
    #[command(flatten)]
    sync: SyncOptions,
    #[command(flatten)]
    split: SplitOptions,
}

pub struct Settings {
    pub model: String,
    pub address: SocketAddr,
    pub key: Option<String>,
    /// All the Macs, whichever of them are in use.
    pub cluster: Cluster,
    pub job: Job,
    pub python: OsString,
    pub sync: SyncOptions,
    pub queue: usize,
    pub max_request_bytes: usize,
    pub wait: Duration,
    pub stall_timeout: Duration,
    pub mac_timeout: Duration,
    pub sets_wired_limit: bool,
    pub is_service: bool,
}

impl Settings {
    /// Where a client on this Mac finds the server.
    pub fn own_address(&self) -> SocketAddr {
        let ip = match self.address.ip() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
            ip => ip,
        };
        SocketAddr::new(ip, self.address.port())
    }
}

impl Args {
    pub(crate) fn resolve(self) -> Result<Settings> {
        let key = read_key(self.api_key_file.as_deref())?;
        let refuse = |cause: String, next| Err(usage(Diagnostic::new(cause, next)));
        if key.is_none() && !self.host.is_loopback() {
            return refuse(
                format!(
                    "other machines can reach {}, so the server needs an API key",
                    self.host
                ),
                "make one with `openssl rand -hex 32 > key.txt`, and give --api-key-file key.txt",
            );
        }
        if self.install && key.is_some() && self.api_key_file.is_none() {
            return refuse(
                format!("a service does not get {KEY_VARIABLE}"),
                "put the key in a file, and give --api-key-file",
            );
        }
        let mut names = self.flags.iter().filter_map(|flag| flag.split('=').next());
        if let Some(name) = names.find(|name| ["--model", "--host", "--port"].contains(name)) {
            return refuse(
                format!("{name} is a flag of boltmesh serve"),
                "give it before --",
            );
        }
        let mut cluster = self.ranks.resolve()?;
        self.split.apply(&mut cluster)?;
        // The engine reports the progress bars of the loader and of the hub, so both must make one.
        let bars = [
            (boltmesh_launch::environment::PROGRESS, "1"),
            ("TQDM_POSITION", "-1"),
        ];
        cluster
            .env
            .extend(bars.map(|(name, value)| (name.into(), value.into())));
        let model = self.model.unwrap_or_default();
        let request = serde_json::json!({"model": model, "flags": self.flags});
        let (python, arguments) = (self.python.name(), Python::arguments(ENGINE, &request)?);
        let job = self.program.job(&mut cluster, python.clone(), arguments)?;
        Ok(Settings {
            model,
            address: SocketAddr::new(self.host, self.port),
            key,
            cluster,
            job,
            python,
            sync: self.sync,
            queue: self.queue,
            max_request_bytes: self.max_request << 20,
            wait: self.wait,
            stall_timeout: self.stall_timeout,
            mac_timeout: self.mac_timeout,
            sets_wired_limit: self.set_wired_limit,
            is_service: self.as_service,
        })
    }
}

fn read_key(file: Option<&Path>) -> Result<Option<String>> {
    let variable = std::env::var_os(KEY_VARIABLE).filter(|key| !key.is_empty());
    let (bytes, source) = match (file, variable) {
        (Some(file), _) => (read_bounded(file)?, file.display().to_string()),
        (None, Some(key)) => (key.into_encoded_bytes(), KEY_VARIABLE.into()),
        (None, None) => return Ok(None),
    };
    let key = bytes
        .strip_prefix("\u{feff}".as_bytes())
        .unwrap_or(&bytes)
        .trim_ascii();
    if !(1..=1024).contains(&key.len()) || !key.iter().all(u8::is_ascii_graphic) {
        return Err(usage(Diagnostic::new(
            format!("{source} does not hold an API key"),
            "give one word of letters, digits and punctuation, such as `openssl rand -hex 32` makes",
        )));
    }
    Ok(Some(String::from_utf8_lossy(key).into_owned()))
}

fn address(text: &str) -> Result<IpAddr, &'static str> {
    match text {
        "localhost" => Ok(Ipv4Addr::LOCALHOST.into()),
        _ => {
            (text.parse()).map_err(|_| "give an IP address of this Mac, or 0.0.0.0 for all of them")
        }
    }
}
