//! `boltmesh doctor`.

use std::io;
use std::process::ExitCode;

use boltmesh_cluster::macos::{Depth, Mac};
use boltmesh_cluster::{Cable, Cluster, End, Hostfile, doctor};
use boltmesh_launch::agent::find_program;

use super::report::{self, Page};
use super::survey::MacArgs;

/// Judge the live Macs and their cables, and say how to fix each problem; changes nothing
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  boltmesh doctor --hostfile hosts.json\n  boltmesh doctor --hosts \
         studio-a,studio-b"
)]
pub struct Args {
    #[command(flatten)]
    macs: MacArgs,
    /// The Python on the Macs whose MLX versions are compared. As with `run`, the one that this
    /// name means here is preferred on every Mac that has it
    #[arg(long, value_name = "PATH", default_value = "python3")]
    python: String,
    /// Report as JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let survey = self.macs.resolve(self.json)?;
        let pythons = pythons(&self.python, survey.hostfile.as_ref());
        let cluster = survey.ask(Depth::Health { pythons: &pythons });
        let path = self.macs.hostfile.unwrap_or_default();
        let path = path.to_string_lossy();
        let findings = doctor::diagnose(
            &cluster,
            survey.hostfile.as_ref().map(|file| (file, &*path)),
        );
        if self.json {
            report::print_json(report::cluster_json(&cluster), &findings)?;
        } else {
            let mut page = Page::for_stream(&io::stdout());
            page.table(cluster.macs.iter().enumerate().map(mac_row));
            page.table(
                cluster
                    .cables
                    .iter()
                    .map(|cable| cable_row(&cluster, cable)),
            );
            page.findings(&findings, &path);
            page.line(&report::totals(&cluster, &findings));
            page.print()?;
        }
        Ok(report::exit_code(&findings))
    }
}

/// Where a rank of `run` would look for this program, in order.
fn pythons(name: &str, file: Option<&Hostfile>) -> Vec<String> {
    let envs = file.iter().flat_map(|file| &file.envs);
    let path = envs.rev().find_map(|setting| setting.strip_prefix("PATH="));
    let here = find_program(name.as_ref(), path.map(Into::into)).ok();
    let mut places = Vec::from_iter(here.and_then(|path| Some(path.to_str()?.to_owned())));
    match path.filter(|_| !name.contains('/')) {
        Some(path) => places.extend(path.split(':').map(|folder| format!("{folder}/{name}"))),
        None => places.push(name.to_owned()),
    }
    places
}

fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".to_owned(), |value| value.to_string())
}

fn mac_row((rank, mac): (usize, &Mac)) -> [(&'static str, String); 7] {
    let model = if mac.answered {
        &mac.model
    } else {
        "(no answer)"
    };
    let memory = mac.memory_mib.map(|mib| format!("{} GiB", mib >> 10));
    let rdma = match mac.is_thunderbolt_4() {
        true => Some("never"),
        false => mac.rdma_enabled.map(|on| if on { "on" } else { "off" }),
    };
    [
        ("rank", rank.to_string()),
        ("Mac", mac.name.clone()),
        ("model", model.to_owned()),
        ("memory", or_dash(memory)),
        ("macOS", or_dash(mac.os.as_ref())),
        ("RDMA", or_dash(rdma)),
        ("MLX", or_dash(mac.version("mlx"))),
    ]
}

fn cable_row(cluster: &Cluster, cable: &Cable) -> [(&'static str, String); 7] {
    let cells = |side, end: &End| {
        let mac = &cluster.macs[end.rank];
        let address = cluster.addresses(end).first().map(ToString::to_string);
        let bridge = mac
            .bridge_of(&end.interface)
            .map(|bridge| format!("(in {})", bridge.name));
        let state = mac.device(&end.device()).map(|device| &device.state);
        [
            (side, cluster.label(end)),
            ("address", or_dash(address.or(bridge))),
            ("state", or_dash(state)),
        ]
    };
    let [from, address, state] = cells("from", &cable.ends[0]);
    let [to, far_address, far_state] = cells("to", &cable.ends[1]);
    let speed = ("speed", report::speed(cable));
    [from, address, state, speed, to, far_address, far_state]
}
