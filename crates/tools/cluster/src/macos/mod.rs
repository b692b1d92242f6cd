//! What a Mac says about itself: one read-only script, and parsers of the programs that it runs.

pub mod firewall;
pub mod hardware;
pub mod inventory;
pub mod network;
pub mod rdma;
pub mod system;
pub mod thunderbolt;
pub mod vitals;

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};

use self::firewall::Firewall;
use self::network::{Interface, Route, Service};
use self::rdma::Device;
use self::system::{OsVersion, Process};
use self::thunderbolt::{FULL_SPEED_GBPS, Port};
use crate::Finding;
use crate::setup::{DAEMON_PATH, RECORD_PATH};
use crate::text::{command_on, shell_word};

/// Starts the lines that frame each program's output; login scripts may print anything else.
const MARK: &str = "@@boltmesh";

const PROFILER: &str = "system_profiler SPThunderboltDataType -json";
const HARDWARE_PORTS: &str = "networksetup -listallhardwareports";
const IFCONFIG: &str = "ifconfig -a";
const SERVICE_ORDER: &str = "networksetup -listnetworkserviceorder";
const SERVICES: &str = "networksetup -listallnetworkservices";
const ROUTES: &str = "netstat -rn -f inet";
const SW_VERS: &str = "sw_vers";
const RDMA_CTL: &str = "rdma_ctl status";
const IBV_DEVICES: &str = "ibv_devices";
const IBV_DEVINFO: &str = "ibv_devinfo -v";
const PMSET: &str = "pmset -g";
const MEMORY: &str = "sysctl -n hw.memsize";
const WIRED_LIMIT: &str = "sysctl -n iogpu.wired_limit_mb";
const PS: &str = "ps -axo pid,command";
pub(crate) const PACKAGES: [&str; 2] = ["mlx", "mlx-lm"];
/// The file by which `boltmesh enable` starts its hook. Its first line ends with the build.
const ENABLE_FILE: &str = "boltmesh-enable.pth";
/// Runs the chosen Python, or fails with status 1 where there is none. Without the developer tools,
/// /usr/bin/python3 only opens a dialog that offers them.
const RUN_PYTHON: &str = concat!(
    r#"{ found=$(command -v "$python") && { [ "$found" != /usr/bin/python3 ] || "#,
    r#"! command -v xcode-select || xcode-select -p; } >/dev/null || false; } && "$python""#
);

/// How much to ask.
#[derive(Clone, Copy, Debug)]
pub enum Depth<'a> {
    /// Cables, ports and addresses.
    Cables,
    /// Also settings, processes, and the versions of the packages that a Python has.
    Health {
        /// Names or paths of interpreters. Each Mac asks the first that it has.
        pythons: &'a [String],
    },
}

/// A line of script whose output [`Answers`] files under `title`.
fn framed(title: &str, command: &str) -> String {
    format!(
        "echo; echo '{MARK} begin {title}'; {{ {command}; }} 2>/dev/null; printf \
         '\\n{MARK} end %s\\n' \"$?\"\n"
    )
}

fn ask_version(package: &str) -> String {
    format!(
        "{RUN_PYTHON} -c 'from importlib.metadata import version; print(version(\"{package}\"))'"
    )
}

/// Lines of script that choose the first of these Pythons that exists, and ask for its packages.
fn package_script(pythons: &[String]) -> String {
    let words: Vec<String> = pythons.iter().map(|python| shell_word(python)).collect();
    let choose = format!(
        "for python in {}; do command -v \"$python\" >/dev/null && break; done; \
         command -v \"$python\" || printf '%s\\n' \"$python\"",
        words.join(" ")
    );
    let versions = PACKAGES.map(|package| framed(package, &ask_version(package)));
    framed("python", &choose) + &versions.concat()
}

/// Lines of script that ask whether `enable` has changed the chosen Python's environment, and for
/// the ids of exo's processes whose environment it has changed.
fn enable_script() -> String {
    let site = "-c 'import sysconfig; print(sysconfig.get_path(\"purelib\"))'";
    let chosen = format!("site=$({RUN_PYTHON} {site}) && head -n 1 \"$site/{ENABLE_FILE}\"");
    // The interpreter and the script are the first words, and either may lie in the environment.
    let prefixes =
        r#"/exo/ { for (i = 2; i <= 3; i++) if (sub("/bin/[^/]*$", "", $i)) print $1, $i }"#;
    let running = format!(
        "{PS} | awk '{prefixes}' | while read -r pid prefix; do \
         if ls \"$prefix\"/lib/python*/site-packages/{ENABLE_FILE} >/dev/null; then echo \"$pid\"; fi; done"
    );
    framed("enabled", &chosen) + &framed("enabled processes", &running)
}

/// The POSIX shell script whose output [`Mac::parse`] reads. It changes nothing.
pub fn script(depth: Depth) -> String {
    let mut script = String::new();
    let mut ask = |title: &str, command: &str| script += &framed(title, command);
    ask("ssh", r#"echo "${SSH_CONNECTION-}""#);
    ask("record", &format!("cat \"{RECORD_PATH}\""));
    ask("daemon", &format!("cat {DAEMON_PATH}"));
    for command in [
        PROFILER,
        HARDWARE_PORTS,
        SERVICE_ORDER,
        SERVICES,
        ROUTES,
        SW_VERS,
    ] {
        ask(command, command);
    }
    ask(IFCONFIG, &format!("{IFCONFIG} || ifconfig"));
    ask(
        "ipconfig",
        "ipconfig getifaddr en0 || ipconfig getifaddr en1",
    );
    // The RDMA programs come last, so that a driver that hangs hides nothing else.
    if let Depth::Health { pythons } = depth {
        for command in [PMSET, MEMORY, WIRED_LIMIT, PS] {
            ask(command, command);
        }
        // Environments hold secrets, so only process ids leave the Mac.
        ask(
            "ps -E",
            "ps -axEww -o pid,command | awk '/ (MLX|JACCL)_RANK=[0-9]/ { print $1 }'",
        );
        ask(
            "exo",
            "cat /Library/LaunchDaemons/io.exo.networksetup.plist >/dev/null",
        );
        script += &package_script(pythons);
        script += &enable_script();
        // A virtual environment's commands are not on the PATH that ssh gives.
        let in_python = ask_version("boltmesh");
        script += &framed("boltmesh", &format!("{in_python} || boltmesh --version"));
        script += &Firewall::script(RUN_PYTHON);
    }
    script += &framed(RDMA_CTL, RDMA_CTL);
    script += &framed(IBV_DEVICES, IBV_DEVICES);
    if matches!(depth, Depth::Health { .. }) {
        // The short form lists no GIDs, but still gives each port's state.
        script += &framed(IBV_DEVINFO, &format!("{IBV_DEVINFO} || ibv_devinfo"));
    }
    script
}

/// The script's output, cut up by program.
#[derive(Default)]
struct Answers<'a> {
    finished: HashMap<&'a str, (String, i32)>,
    unfinished: Option<&'a str>,
}

impl<'a> Answers<'a> {
    fn split(output: &'a str) -> Self {
        let mut answers = Self::default();
        let mut text = String::new();
        for line in output.lines() {
            match line
                .strip_prefix(MARK)
                .and_then(|rest| rest.trim().split_once(' '))
            {
                Some(("begin", title)) => {
                    answers.unfinished = Some(title);
                    text.clear();
                }
                Some(("end", status)) => {
                    if let Some(title) = answers.unfinished.take() {
                        let status = status.parse().unwrap_or(1);
                        answers
                            .finished
                            .insert(title, (text.trim().to_owned(), status));
                    }
                }
                _ => text.extend([line, "\n"]),
            }
        }
        answers
    }

    fn of(&self, title: &str) -> Option<&str> {
        let (text, status) = self.finished.get(title)?;
        (*status == 0).then_some(text)
    }

    fn number(&self, title: &str) -> Option<u64> {
        self.of(title)?.split_whitespace().last()?.parse().ok()
    }

    fn version(&self, title: &str) -> Option<String> {
        let word = self.of(title)?.split_whitespace().last()?;
        word.starts_with(|c: char| c.is_ascii_digit())
            .then(|| word.to_owned())
    }

    fn required(&self, command: &'static str) -> Result<&str, (&'static str, String)> {
        match self.finished.get(command) {
            Some((text, 0)) => Ok(text),
            Some((_, 127)) => Err((command, "was not found; is this a Mac?".to_owned())),
            Some((_, status)) => Err((command, format!("failed with status {status}"))),
            None => Err((command, "gave no answer".to_owned())),
        }
    }
}

/// The program that was running when the script's output stopped, if it stopped in one.
pub fn unfinished_program(output: &str) -> Option<&str> {
    Answers::split(output).unfinished
}

/// One Mac. An absent value means that its program was not run, was missing or failed.
#[derive(Clone, Debug, Default)]
pub struct Mac {
    /// The name that ssh was given.
    pub name: String,
    /// Whether the Mac described its ports and interfaces. If not, all else is empty.
    pub answered: bool,
    /// Such as "Mac Studio".
    pub model: String,
    /// Its Thunderbolt ports, by number.
    pub ports: Vec<Port>,
    /// Its network interfaces.
    pub interfaces: Vec<Interface>,
    /// Its IPv4 routes to networks.
    pub routes: Vec<Route>,
    /// Its network services.
    pub services: Vec<Service>,
    /// Where our ssh connection came from.
    pub ssh_client: Option<IpAddr>,
    /// Where our ssh connection arrived.
    pub ssh_server: Option<IpAddr>,
    /// The address of `en0` or else `en1`, which MLX's own tool takes for the Mac's.
    pub primary_address: Option<Ipv4Addr>,
    /// Its macOS.
    pub os: Option<OsVersion>,
    /// What `rdma_ctl status` says.
    pub rdma_enabled: Option<bool>,
    /// The names of its RDMA devices.
    pub device_names: Option<Vec<String>>,
    /// Their state.
    pub devices: Option<Vec<Device>>,
    /// The idle time after which it sleeps; 0 is never.
    pub sleep_minutes: Option<u64>,
    /// Its RAM.
    pub memory_mib: Option<u64>,
    /// How much of that the GPU may wire; 0 is the system's default.
    pub wired_limit_mib: Option<u64>,
    /// Processes that are exo or ranks.
    pub processes: Vec<Process>,
    /// Whether exo's network daemon is installed.
    pub exo_daemon: bool,
    /// The ids of processes whose Python environment `boltmesh enable` has changed.
    pub enabled_pids: Vec<u32>,
    /// The build that `boltmesh enable` has put into the asked Python's environment.
    pub enabled_build: Option<String>,
    /// The Python that was asked.
    pub python: String,
    /// What keeps that Python from listening, if anything is known to.
    pub firewall: Option<Firewall>,
    /// The versions of MLX, mlx-lm and boltmesh, where found.
    pub versions: Vec<(&'static str, String)>,
    /// Those of MLX and mlx-lm that its Python was asked for and does not have.
    pub packages_lacking: Vec<&'static str>,
    /// The text of our record of its state before set-up.
    pub record: Option<String>,
    /// The text of our launch daemon.
    pub daemon: Option<String>,
}

impl Mac {
    /// A Mac of which only the name is known.
    pub fn silent(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            ..Self::default()
        }
    }

    /// Reads the output of [`script`].
    pub fn parse(name: &str, output: &str) -> Result<Self, Box<Finding>> {
        Self::read(name, &Answers::split(output)).map_err(|(command, fault)| {
            let next = format!("see what it says: {}", command_on(name, command));
            Box::new(
                Finding::error(
                    "unreadable",
                    format!("on {name}, `{command}` {fault}"),
                    next,
                )
                .on(name),
            )
        })
    }

    fn read(name: &str, answers: &Answers) -> Result<Self, (&'static str, String)> {
        let profile = answers.required(PROFILER)?;
        let interface_of = network::thunderbolt_interfaces(answers.required(HARDWARE_PORTS)?);
        let (model, ports) =
            thunderbolt::parse(profile, &interface_of).map_err(|fault| (PROFILER, fault))?;
        let connection: Vec<&str> = answers.of("ssh").unwrap_or_default().split(' ').collect();
        let ssh_address = |field: usize| network::address(connection.get(field)?);
        let version = |title| Some((title, answers.version(title)?));
        let services = answers
            .of(SERVICE_ORDER)
            .map(network::services)
            .filter(|found| !found.is_empty());
        Ok(Self {
            name: name.to_owned(),
            answered: true,
            model,
            ports,
            interfaces: network::interfaces(answers.required(IFCONFIG)?),
            routes: answers.of(ROUTES).map(network::routes).unwrap_or_default(),
            services: services
                .or_else(|| answers.of(SERVICES).map(network::bridge_service))
                .unwrap_or_default(),
            ssh_client: ssh_address(0),
            ssh_server: ssh_address(2).or_else(|| network::address(name.rsplit('@').next()?)),
            primary_address: answers.of("ipconfig").and_then(|text| text.parse().ok()),
            os: answers.of(SW_VERS).and_then(OsVersion::parse),
            rdma_enabled: answers
                .finished
                .get(RDMA_CTL)
                .and_then(|(text, _)| rdma::enabled(text)),
            device_names: answers.of(IBV_DEVICES).map(rdma::device_names),
            devices: answers.of(IBV_DEVINFO).map(rdma::devices),
            sleep_minutes: answers.of(PMSET).and_then(system::sleep_minutes),
            memory_mib: answers.number(MEMORY).map(|bytes| bytes >> 20),
            wired_limit_mib: answers.number(WIRED_LIMIT),
            processes: system::rivals(
                answers.of(PS).unwrap_or_default(),
                answers.of("ps -E").unwrap_or_default(),
            ),
            exo_daemon: answers.of("exo").is_some(),
            enabled_pids: (answers.of("enabled processes").unwrap_or_default().lines())
                .filter_map(|pid| pid.parse().ok())
                .collect(),
            enabled_build: answers.version("enabled"),
            python: answers.of("python").unwrap_or_default().to_owned(),
            firewall: Firewall::read(answers),
            versions: PACKAGES
                .into_iter()
                .chain(["boltmesh"])
                .filter_map(version)
                .collect(),
            packages_lacking: PACKAGES
                .into_iter()
                .filter(|package| matches!(answers.finished.get(package), Some((_, 1))))
                .collect(),
            record: answers.of("record").map(str::to_owned),
            daemon: answers.of("daemon").map(str::to_owned),
        })
    }

    /// Whether no port is seen to reach the speed of Thunderbolt 5.
    pub(crate) fn has_only_slow_ports(&self) -> bool {
        let speeds = (self.ports.iter()).filter_map(|port| port.ceiling_gbps.or(port.speed_gbps));
        speeds.max().is_some_and(|gbps| gbps < FULL_SPEED_GBPS)
    }

    /// Whether its ports are older than Thunderbolt 5. An idle port tells. Where all are busy,
    /// the sign is that enabling RDMA has made no devices.
    pub fn is_thunderbolt_4(&self) -> bool {
        let has_idle_port = self.ports.iter().any(|port| port.ceiling_gbps.is_some());
        let enabled_in_vain = self.rdma_enabled == Some(true)
            && self.device_names.as_ref().is_some_and(Vec::is_empty);
        self.has_only_slow_ports() && (has_idle_port || enabled_in_vain)
    }

    /// The interface of that name.
    pub fn interface(&self, name: &str) -> Option<&Interface> {
        self.interfaces
            .iter()
            .find(|interface| interface.name == name)
    }

    /// The version of "mlx", "mlx-lm" or "boltmesh".
    pub fn version(&self, package: &str) -> Option<&str> {
        Some(&self.versions.iter().find(|(name, _)| *name == package)?.1)
    }

    /// The RDMA device of that name.
    pub fn device(&self, name: &str) -> Option<&Device> {
        self.devices
            .as_ref()?
            .iter()
            .find(|device| device.name == name)
    }

    /// The bridge that has this interface as a member.
    pub fn bridge_of(&self, name: &str) -> Option<&Interface> {
        self.interfaces
            .iter()
            .find(|bridge| bridge.members.iter().any(|member| member == name))
    }

    /// Whether an interface is a Thunderbolt port, or a bridge over one.
    pub fn is_thunderbolt(&self, interface: &Interface) -> bool {
        let mut names = self.ports.iter().filter_map(|port| port.interface.as_ref());
        names.any(|name| *name == interface.name || interface.members.contains(name))
    }
}
