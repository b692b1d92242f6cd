//! Software that is absent, too old, or not the same on all Macs.

use super::macs::is_too_old;
use crate::Finding;
use crate::macos::system::major_minor;
use crate::macos::{Mac, PACKAGES};
use crate::text::{list, shell_word};

/// Earlier releases of mlx-lm skip layers when a pipeline's stages are uneven.
const SOUND_MLX_LM: (u32, u32) = (0, 32);

pub(super) fn compare(macs: &[Mac]) -> Vec<Finding> {
    let mut findings = Vec::from_iter(old_mlx_lm(macs));
    findings.extend(differing(macs, "macOS", |mac| {
        Some(mac.os.as_ref().filter(|_| !is_too_old(mac))?.to_string())
    }));
    for package in ["mlx", "mlx-lm", "boltmesh"] {
        findings.extend(differing(macs, package, |mac| {
            sound_version(mac, package).map(str::to_owned)
        }));
    }
    findings.extend(
        PACKAGES
            .into_iter()
            .filter_map(|package| lacking(macs, package)),
    );
    findings.extend(unevenly_enabled(macs));
    findings
}

/// Under another launcher, ranks on JACCL and on boltmesh, or on two builds, cannot join one job.
fn unevenly_enabled(macs: &[Mac]) -> Option<Finding> {
    let (_, odd, described) = minority(macs, |mac| {
        mac.answered.then(|| match &mac.enabled_build {
            Some(build) => format!("enabled with {build}"),
            None => "not enabled".to_owned(),
        })
    })?;
    let finding = Finding::warning(
        "enable-differs",
        format!("a job that another launcher starts would fail, as boltmesh is {described}"),
        "run `boltmesh enable` or `boltmesh disable` with --hostfile, and the same --python",
    );
    Some(odd.into_iter().fold(finding, Finding::on))
}

/// The Mac's version of a package, unless it is one that no other Mac should be brought to.
fn sound_version<'a>(mac: &'a Mac, package: &str) -> Option<&'a str> {
    let is_old = |version| major_minor(version).is_some_and(|number| number < SOUND_MLX_LM);
    mac.version(package)
        .filter(|version| package != "mlx-lm" || !is_old(version))
}

/// The command that installs what other Macs have, or else the newest release.
fn install(macs: &[Mac], package: &str) -> String {
    match macs.iter().find_map(|mac| sound_version(mac, package)) {
        Some(version) => format!(
            "pip install {}",
            shell_word(&format!("{package}=={version}"))
        ),
        None => format!("pip install --upgrade {package}"),
    }
}

fn old_mlx_lm(macs: &[Mac]) -> Option<Finding> {
    let old: Vec<(&str, &str)> = (macs.iter())
        .filter(|mac| sound_version(mac, "mlx-lm").is_none())
        .filter_map(|mac| Some((mac.name.as_str(), mac.version("mlx-lm")?)))
        .collect();
    let (major, minor) = SOUND_MLX_LM;
    let cause = format!(
        "mlx-lm is {}; before {major}.{minor}.0, its own pipeline split silently skips layers \
         when the Macs' shares are uneven",
        list(
            old.iter()
                .map(|(name, version)| format!("{version} on {name}"))
        )
    );
    let names = old.iter().map(|&(name, _)| name);
    let next = format!("on {}: {}", list(names.clone()), install(macs, "mlx-lm"));
    (!old.is_empty()).then(|| names.fold(Finding::warning("mlx-lm-old", cause, next), Finding::on))
}

/// A package that only some of the Macs have, or MLX where none has it.
fn lacking(macs: &[Mac], package: &str) -> Option<Finding> {
    let without: Vec<&Mac> = (macs.iter())
        .filter(|mac| mac.packages_lacking.contains(&package))
        .collect();
    let names = without.iter().map(|mac| mac.name.as_str());
    let mut pythons: Vec<&str> = without.iter().map(|mac| mac.python.as_str()).collect();
    pythons.sort_unstable();
    pythons.dedup();
    let place = format!("{} (asked: {})", list(names.clone()), list(pythons));
    let finding = if without.is_empty() {
        return None;
    } else if macs.iter().any(|mac| mac.version(package).is_some()) {
        Finding::warning(
            "versions-differ",
            format!(
                "{package} versions differ: other Macs have it, but it was not found on {place}"
            ),
            format!(
                "install it there ({}), or name the Python that has it with --python",
                install(macs, package)
            ),
        )
    } else if package == "mlx" {
        Finding::warning(
            "no-mlx",
            format!("MLX was not found on any Mac, so no versions were compared: {place}"),
            "activate the environment that has it, or name its Python with --python; if there is \
             none, run `pip install mlx-lm` in one at the same path on every Mac",
        )
    } else {
        return None;
    };
    Some(names.fold(finding, Finding::on))
}

/// If the Macs differ: the usual value, the Macs that have another, and who has which, in words.
fn minority(
    macs: &[Mac],
    version: impl Fn(&Mac) -> Option<String>,
) -> Option<(String, Vec<&str>, String)> {
    let mut groups: Vec<(String, Vec<&str>)> = Vec::new();
    for (mac, version) in macs.iter().filter_map(|mac| Some((mac, version(mac)?))) {
        match groups.iter_mut().find(|(known, _)| *known == version) {
            Some((_, names)) => names.push(&mac.name),
            None => groups.push((version, vec![&mac.name])),
        }
    }
    groups.sort_by_key(|(_, names)| std::cmp::Reverse(names.len()));
    let ((usual, _), odd) = groups.split_first().filter(|(_, odd)| !odd.is_empty())?;
    let described: Vec<String> = groups
        .iter()
        .map(|(version, names)| format!("{version} on {}", list(names)))
        .collect();
    let odd = odd.iter().flat_map(|(_, names)| names).copied();
    Some((usual.clone(), odd.collect(), described.join("; ")))
}

/// Blames the Macs that are not in the largest group.
fn differing(
    macs: &[Mac],
    what: &str,
    version: impl Fn(&Mac) -> Option<String>,
) -> Option<Finding> {
    let (usual, odd, described) = minority(macs, version)?;
    let next = match what {
        "macOS" => {
            "bring all to one build in System Settings > General > Software Update".to_owned()
        }
        _ => format!(
            "on {}: pip install {}",
            list(&odd),
            shell_word(&format!("{what}=={usual}"))
        ),
    };
    let cause = format!("{what} versions differ: {described}");
    Some(odd.into_iter().fold(
        Finding::warning("versions-differ", cause, next),
        Finding::on,
    ))
}
