//! The virtual device of a job started with `--link virtual`.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result};
use boltmesh_base::Diagnostic;
use boltmesh_fabric::{Fabric, Report};
use boltmesh_output::byte_size;
use boltmesh_output::files::Destination;

use crate::environment;
use crate::options::Cluster;

pub struct VirtualDevice {
    fabric: Fabric,
    library: PathBuf,
    report_file: Option<Destination>,
    stats: bool,
}

impl VirtualDevice {
    pub fn create(cluster: &Cluster) -> Result<Self> {
        Ok(Self {
            library: boltmesh_fabric::library_path()?,
            report_file: cluster
                .device_report
                .as_deref()
                .map(Destination::check)
                .transpose()?,
            fabric: Fabric::create(cluster.matrix.rows(), &cluster.device_settings)
                .context("cannot create the virtual device")?,
            stats: cluster.stats,
        })
    }

    pub fn env(&self, rank: usize) -> impl Iterator<Item = (OsString, OsString)> {
        let own = self.fabric.env(rank).into_iter();
        own.map(|(name, value)| (name.into(), value.into()))
            .chain([(environment::VERBS_LIB.into(), self.library.clone().into())])
    }

    /// Reports on the job that has ended, in which `unclosed` were killed or frozen, and had no chance to close. Returns
    /// whether the device's rules were kept.
    pub fn conclude(self, unclosed: &[usize], mut say: impl FnMut(String)) -> Result<bool> {
        unclosed.iter().for_each(|&rank| self.fabric.excuse(rank));
        let report = self.record(&mut say)?;
        if !report.breaches.is_empty() {
            let cause = format!(
                "the job broke the virtual device's rules\n  {}",
                report.breaches.join("\n  ")
            );
            let next = "on a Mac this could lose data or hang the driver; please report it";
            say(format!("error: {}", Diagnostic::new(cause, next)));
        }
        Ok(report.breaches.is_empty())
    }

    /// Says and writes the counts, if that was asked for.
    pub fn record(&self, say: impl FnOnce(String)) -> Result<Report> {
        let report = self.fabric.report();
        if self.stats {
            say(counts(&report));
        }
        if let Some(file) = &self.report_file {
            let mut json = serde_json::to_value(&report)?;
            json["version"] = 1.into();
            json["source"] = "virtual".into();
            file.write(&format!("{json:#}\n"))?;
        }
        Ok(report)
    }
}

fn counts(report: &Report) -> String {
    let mut lines = vec!["boltmesh: counted by the virtual device:".to_owned()];
    lines.extend(report.cables.iter().map(|cable| {
        let [near, far] = &cable.ends;
        format!(
            "  cable rank {} {} - rank {} {}: {} bytes ({}){}",
            near.rank,
            near.device,
            far.rank,
            far.device,
            cable.bytes(),
            byte_size(cable.bytes()),
            if cable.down { ", down" } else { "" }
        )
    }));
    lines.extend(report.devices.iter().map(|device| {
        format!(
            "  device rank {} {}: regions {}, queue pairs {} (most at once)",
            device.rank, device.device, device.peak_regions, device.peak_queue_pairs
        )
    }));
    lines.join("\n")
}
