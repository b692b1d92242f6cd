//! From what `--model` names to a config, and to the best account of its tensors.

use std::path::Path;

use anyhow::{Context, Result, bail};
use boltmesh_cluster::Diagnostic;
use boltmesh_cluster::text::printable;
use boltmesh_sizing::{Files, Model, Precision, Weights};

use crate::weights::{self, cause};
use crate::{MAX_FILE_BYTES, hub, read};

const CONFIG: &str = "config.json";
const QUANT_CONFIG: &str = "hf_quant_config.json";

pub struct Checkpoint {
    /// As the user gave it.
    pub name: String,
    /// The hub name or folder that mlx-lm would load; `None` for a config on its own.
    pub location: Option<String>,
    /// What is amiss with its files.
    pub notes: Vec<String>,
    files: Files,
}

impl Checkpoint {
    /// A path that exists wins over a hub name, as in mlx-lm.
    pub fn find(name: &str) -> Result<Self> {
        let path = Path::new(name);
        let mut notes = Vec::new();
        let (files, location) = if path.is_dir() {
            (in_folder(path, &mut notes)?, Some(name.to_owned()))
        } else if path.exists() && path.ends_with(CONFIG) {
            let folder = path.parent().filter(|folder| *folder != Path::new(""));
            let folder = folder.unwrap_or(Path::new("."));
            let files = in_folder(folder, &mut notes)?;
            let is_model = files.weights.is_some() || !notes.is_empty();
            (files, is_model.then(|| folder.display().to_string()))
        } else if path.exists() {
            let files = Files {
                config: read(path)?,
                ..Files::default()
            };
            (files, None)
        } else if hub::is_name(name) {
            let files = by_name(name, &mut notes);
            let files = files.with_context(|| format!("{name} is no file or folder here"))?;
            (files, Some(name.to_owned()))
        } else {
            let next = "give a config.json, a model's folder, or a hub name such as mlx-community/Qwen3-32B-4bit";
            bail!(Diagnostic::new(
                format!("there is no file or folder {name:?}"),
                next
            ));
        };
        Ok(Self {
            name: name.to_owned(),
            location,
            notes,
            files,
        })
    }

    pub fn model(&self, precision: Option<Precision>) -> Result<Model> {
        let model = Model::measure(&self.files, precision);
        model.with_context(|| {
            let name = printable(&self.name);
            match self.notes.first() {
                Some(note) => format!("{name} ({note})"),
                None => name,
            }
        })
    }
}

fn in_folder(folder: &Path, notes: &mut Vec<String>) -> Result<Files> {
    let side = Some(folder.join(QUANT_CONFIG)).filter(|path| path.is_file());
    Ok(Files {
        config: read(&folder.join(CONFIG))?,
        quant_config: side.as_deref().map(read).transpose()?,
        weights: weights::in_folder(folder, notes),
    })
}

/// From the hub's cache if all of the model is there, and otherwise from the hub.
fn by_name(name: &str, notes: &mut Vec<String>) -> Result<Files> {
    let snapshot = hub::snapshot(name).filter(|folder| folder.join(CONFIG).is_file());
    let cached = snapshot
        .map(|folder| in_folder(&folder, notes))
        .transpose()?;
    match (cached, hub::offline()) {
        (Some(files), Some(_)) => Ok(files),
        (Some(files), _) if matches!(files.weights, Some(Weights::Headers(_))) => Ok(files),
        (None, Some(variable)) => bail!(Diagnostic::new(
            format!("it is not in the hub's cache, and {variable} is set"),
            format!("unset that, or {}", hub::BY_HAND)
        )),
        (None, None) => on_hub(name, notes),
        (Some(files), None) => {
            let mut fresh = Vec::new();
            let answer = on_hub(name, &mut fresh);
            match &answer {
                Ok(_) => *notes = fresh,
                Err(error) => notes.push(format!("{}, so the hub's cache is used", cause(error))),
            }
            Ok(answer.unwrap_or(files))
        }
    }
}

fn on_hub(name: &str, notes: &mut Vec<String>) -> Result<Files> {
    let config = hub::file(name, CONFIG, MAX_FILE_BYTES)?.with_context(|| hub::denied("404"))?;
    let mut files = Files {
        config,
        ..Files::default()
    };
    match hub::file(name, QUANT_CONFIG, MAX_FILE_BYTES) {
        Ok(side) => files.quant_config = side,
        Err(error) => notes.push(format!("{QUANT_CONFIG} is not read: {}", cause(&error))),
    }
    files.weights = weights::on_hub(name, notes);
    Ok(files)
}
