//! Reads the headers of a checkpoint's weight files, in a folder or on the hub. Where they cannot
//! all be had it takes the index, and a note says why.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::{Context, Result, anyhow};
use boltmesh_cluster::text::{count, printable};
use boltmesh_sizing::{Headers, Index, Weights};

use crate::{hub, read_at_most};

const INDEX: &str = "model.safetensors.index.json";
/// A model with hundreds of experts in each layer has an index of tens of megabytes.
const MAX_INDEX_BYTES: u64 = 256 << 20;
/// Most headers are shorter, and so take one request.
const FIRST_BYTES: u64 = 64 << 10;
const READERS: usize = 12;

/// An error without its advice, to stand in a note.
pub fn cause(error: &anyhow::Error) -> String {
    printable(&boltmesh_output::diagnose(error, "").cause)
}

/// The files that mlx-lm loads.
fn is_loaded(name: &str) -> bool {
    name.starts_with("model") && name.ends_with(".safetensors") && !name.contains('/')
}

fn loaded(names: impl IntoIterator<Item = String>) -> BTreeSet<String> {
    names.into_iter().filter(|name| is_loaded(name)).collect()
}

fn index(bytes: Result<Option<Vec<u8>>>, notes: &mut Vec<String>) -> Option<Index> {
    let index = bytes.and_then(|bytes| Ok(bytes.as_deref().map(Index::read).transpose()?));
    let complain = |error: &_| notes.push(format!("{INDEX} is not used: {}", cause(error)));
    index.inspect_err(complain).ok()?
}

/// The headers of all the files, and the size that each file should have. `start` gives at most so
/// many of a file's first bytes, or `None` if there is no such file.
fn headers(
    files: &BTreeSet<String>,
    start: impl Fn(&str, u64) -> Result<Option<Vec<u8>>> + Sync,
) -> Result<Option<(Headers, u64)>> {
    let files = Vec::from_iter(files);
    let (found, next) = (Mutex::new((Headers::default(), 0)), AtomicUsize::new(0));
    let add = |name: &str| {
        let Some(mut bytes) = start(name, FIRST_BYTES)? else {
            return Ok(false);
        };
        let end = Headers::end(&bytes)?;
        if end > FIRST_BYTES {
            bytes = start(name, end)?.unwrap_or_default();
        }
        let (headers, total_bytes) = &mut *found.lock().expect("no reader panics");
        *total_bytes += headers.add(&bytes)?;
        anyhow::Ok(true)
    };
    let reader = || {
        while let Some(name) = files.get(next.fetch_add(1, Relaxed)) {
            let outcome = add(name).with_context(|| format!("{name} is not measured"));
            if !matches!(outcome, Ok(true)) {
                next.store(files.len(), Relaxed);
                return outcome;
            }
        }
        Ok(true)
    };
    let outcomes: Result<Vec<_>> = std::thread::scope(|scope| {
        let readers: Vec<_> = (0..READERS.min(files.len()))
            .map(|_| scope.spawn(reader))
            .collect();
        let join = readers.into_iter().map(|reader| reader.join());
        join.map(|outcome| outcome.expect("no reader panics"))
            .collect()
    });
    let is_whole = !files.is_empty() && !outcomes?.contains(&false);
    Ok(is_whole.then(|| found.into_inner().expect("no reader panics")))
}

/// How many files there should be, by a name such as `model-00001-of-00005.safetensors`.
fn series(name: &str) -> Option<usize> {
    name.strip_suffix(".safetensors")?
        .rsplit_once("-of-")?
        .1
        .parse()
        .ok()
}

pub fn in_folder(folder: &Path, notes: &mut Vec<String>) -> Option<Weights> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let mut files = loaded(entries.filter_map(|entry| entry.file_name().into_string().ok()));
    files.retain(|name| folder.join(name).is_file());
    let path = Some(folder.join(INDEX)).filter(|path| path.is_file());
    let index = index(
        path.map(|path| read_at_most(&path, MAX_INDEX_BYTES))
            .transpose(),
        notes,
    );

    // An index that lists other files than these was copied from another checkpoint.
    let listed = index.as_ref().map(|index| loaded(index.files.clone()));
    let listed = listed.filter(|listed| listed.is_superset(&files));
    let wanted = listed.map(|listed| listed.len());
    let wanted = wanted.or_else(|| files.iter().filter_map(|name| series(name)).min());
    let start = |name: &str, bytes| {
        let mut start = Vec::new();
        File::open(folder.join(name))?
            .take(bytes)
            .read_to_end(&mut start)?;
        Ok(Some(start))
    };
    let measured = match wanted.filter(|&wanted| wanted > files.len()) {
        Some(_) if files.is_empty() => Err(anyhow!("the folder has none of its weight files")),
        Some(wanted) => Err(anyhow!(
            "the folder has {} of {}",
            files.len(),
            count(wanted, "weight file")
        )),
        None => headers(&files, start),
    };
    match measured {
        Ok(Some((headers, whole_bytes))) => {
            // The hub's cache is made of links, which `DirEntry::metadata` would not follow.
            let sizes = files
                .iter()
                .filter_map(|name| Some(folder.join(name).metadata().ok()?.len()));
            if sizes.fold(0, u64::saturating_add) < whole_bytes {
                notes.push("the weight files are shorter than their headers say; finish the download before you run the model".into());
            }
            return Some(Weights::Headers(headers));
        }
        Ok(None) => {}
        Err(error) => notes.push(cause(&error)),
    }
    index.map(Weights::Index)
}

pub fn on_hub(model: &str, notes: &mut Vec<String>) -> Option<Weights> {
    let index = index(hub::file(model, INDEX, MAX_INDEX_BYTES), notes);
    let read =
        |files: Vec<_>| headers(&loaded(files), |name, bytes| hub::start(model, name, bytes));
    let listed = match &index {
        Some(index) => Vec::from_iter(index.files.clone()),
        None => vec!["model.safetensors".to_owned()],
    };
    let measured = read(listed).and_then(|found| match found {
        None => read(hub::listing(model)?),
        found => Ok(found),
    });
    match measured {
        Ok(Some((headers, _))) => return Some(Weights::Headers(headers)),
        Ok(None) => notes.push("the hub has no model*.safetensors under that name, which are the files that mlx-lm loads".into()),
        Err(error) => notes.push(cause(&error)),
    }
    index.map(Weights::Index)
}
