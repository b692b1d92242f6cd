//! From counts to conclusions.

use crate::report::{Cause, Count, Counts, Device, Regions, Scope};

/// The queue pairs that Apple documents for a device, some of which advertise more.
const DOCUMENTED_QUEUE_PAIRS: usize = 10;

/// What newer systems advertise. Where 11 were advertised 10 worked, so one of these may not.
const NEWER_QUEUE_PAIRS: usize = 3;

/// What the trials on one device showed.
pub struct Evidence {
    pub counts: Counts,
    pub scope: Scope,
    /// The count when the first trial was repeated.
    pub again: Option<usize>,
    pub largest_bytes: Option<usize>,
}

/// Whether a second taker shares a cap that the first has reached: it got none, or all it asked for.
pub fn is_shared(second: Option<&Count>) -> Option<bool> {
    match second? {
        count if !count.is_capped() => Some(false),
        count => (count.granted == 0).then_some(true),
    }
}

/// What a cap counts, from how it moves with the size. Small regions are `ratio` times smaller
/// than those of which `cap` were granted, and are not tried where the large ones settle it.
pub fn counts(cap: usize, small: Option<&Count>, large: Option<&Count>, ratio: usize) -> Counts {
    match (small, large.map(|large| large.granted)) {
        (None, Some(large)) if large == cap => Counts::Regions,
        (Some(small), Some(large)) if large == cap && small.granted == cap => Counts::Regions,
        (Some(small), Some(large)) if large < cap && small.granted >= cap => {
            match small.is_capped() && small.granted < cap * ratio {
                true => Counts::Both,
                false => Counts::Bytes,
            }
        }
        _ => Counts::Unknown,
    }
}

/// The devices that claim the same limits as `device`, itself included.
fn alike<'a>(device: &Device, all: &'a [Device]) -> impl Iterator<Item = &'a Device> {
    let claims = |device: &Device| (device.advertised.max_mr, device.advertised.max_qp);
    let own = claims(device);
    all.iter().filter(move |other| claims(other) == own)
}

fn lacks_queue_pairs(device: &Device) -> bool {
    let expected = match device.advertised.max_qp {
        NEWER_QUEUE_PAIRS => NEWER_QUEUE_PAIRS - 1,
        advertised => advertised.min(DOCUMENTED_QUEUE_PAIRS),
    };
    device
        .queue_pairs
        .as_ref()
        .is_none_or(|count| count.granted < expected)
}

pub fn queue_pair_cause(device: &Device, all: &[Device], scope: Scope) -> Cause {
    let granted = |device: &Device| device.queue_pairs.as_ref().map(|count| count.granted);
    if !device.queue_pairs.as_ref().is_some_and(Count::is_capped) {
        Cause::Unknown
    } else if scope == Scope::Process
        || granted(device) >= Some(device.advertised.max_qp.min(DOCUMENTED_QUEUE_PAIRS))
    {
        Cause::Driver
    } else if alike(device, all).any(|other| granted(other) > granted(device)) {
        Cause::Held
    } else if !lacks_queue_pairs(device) {
        Cause::LikelyDriver
    } else {
        Cause::LikelyHeld
    }
}

/// The diagnosis, given the `first` count on the device that was studied.
pub fn regions(device: &Device, first: &Count, all: &[Device], evidence: Evidence) -> Regions {
    let granted: Vec<_> = alike(device, all)
        .filter_map(|other| Some(other.regions.as_ref()?.granted))
        .collect();
    let measured = granted.iter().copied().fold(first.granted, usize::max);
    let fewest = granted.iter().copied().fold(first.granted, usize::min);
    let advertised = device.advertised.max_mr;
    let (cause, because) = if !first.is_capped() {
        (Cause::Unknown, "no registration was refused".into())
    } else if let Some(again) = evidence.again.filter(|&again| again > first.granted) {
        (
            Cause::Held,
            format!(
                "the count rose from {} to {again} during the survey",
                first.granted
            ),
        )
    } else if let Some(again) = evidence.again.filter(|&again| again < first.granted) {
        let why = "either another program took some, or the driver does not give regions back";
        (
            Cause::Unknown,
            format!(
                "the count fell from {} to {again} during the survey: {why}",
                first.granted
            ),
        )
    } else if fewest < measured {
        (
            Cause::Held,
            format!("one device gave {fewest} where another of its kind gave {measured}"),
        )
    } else if (evidence.counts, evidence.scope) == (Counts::Bytes, Scope::Process) {
        let why = "it counts bytes, and each process has its own; see `ulimit -l`";
        (Cause::LockedMemory, why.into())
    } else if advertised > 0 && measured >= advertised {
        (Cause::Driver, "every advertised region was free".into())
    } else if matches!(evidence.scope, Scope::Process | Scope::ProtectionDomain) {
        (
            Cause::Driver,
            "a second process got as many again, so other programs do not count against it".into(),
        )
    } else if lacks_queue_pairs(device) {
        (
            Cause::LikelyHeld,
            "queue pairs are missing too, as when another program is using the device".into(),
        )
    } else if granted.len() > 1 && measured > 0 {
        let doubt = "though a program that held equally many regions on each would look the same";
        (
            Cause::LikelyDriver,
            format!(
                "{} devices agree and their queue pairs are free, {doubt}",
                granted.len()
            ),
        )
    } else {
        let why = "a lower cap looks the same as a program that holds regions and no queue pair";
        (Cause::Unknown, why.into())
    };
    Regions {
        device: device.name.clone(),
        advertised,
        measured,
        fewest,
        end: first.end.clone(),
        counts: evidence.counts,
        scope: evidence.scope,
        cause,
        because,
        largest_bytes: evidence.largest_bytes,
    }
}
