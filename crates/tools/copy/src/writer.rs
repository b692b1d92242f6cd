//! Carries a plan out. A file is written as a draft, flushed, and only then given its name.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::path::Path;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::SystemTime;

use anyhow::{Result, bail, ensure};
use boltmesh_cluster::Diagnostic;
use serde::{Deserialize, Serialize};

use crate::blocks::{Block, spans};
use crate::destination::{make_folder, open_private};
use crate::manifest::{FileInfo, Kind, Manifest};
use crate::plan::{Plan, Step};
use crate::{cannot, shown};

/// How many finished drafts may wait for the disk.
const QUEUED_FILES: usize = 8;

/// What there is to do for each block of each file, in the manifest's order.
pub enum Piece {
    /// The destination has these bytes, or takes no part.
    Same,
    /// It has others, which stay.
    Differs,
    New(Block),
}

/// What happened at one destination. Files and links count; folders do only if they differ.
#[derive(Default, Serialize, Deserialize)]
pub struct Tally {
    pub copied: usize,
    pub skipped: usize,
    pub differing: Vec<String>,
    pub written_bytes: u64,
}

pub struct Writer<'a> {
    plan: &'a Plan,
    manifest: &'a Manifest,
    tally: Tally,
}

type Finished<'a> = (File, &'a Path, FileInfo, bool);

impl<'a> Writer<'a> {
    /// If the pieces end early, it stops with an error and leaves its draft for the next run.
    pub fn run(plan: &'a Plan, manifest: &'a Manifest, pieces: Receiver<Piece>) -> Result<Tally> {
        let mut writer = Self {
            plan,
            manifest,
            tally: Tally::default(),
        };
        writer.make_folders()?;
        std::thread::scope(|scope| {
            let (finished, drafts) = mpsc::sync_channel(QUEUED_FILES);
            let publisher = scope.spawn(|| {
                drafts
                    .into_iter()
                    .try_for_each(|draft| publish(plan, draft))
            });
            let written = writer.write_files(&pieces, finished);
            publisher
                .join()
                .expect("publishing does not panic")
                .and(written)
        })?;
        // Last, so that none leads to a file that is yet to come.
        writer.make_links()?;
        writer.tally.differing.sort();
        Ok(writer.tally)
    }

    fn make_folders(&mut self) -> Result<()> {
        for (entry, step) in self.manifest.entries.iter().zip(&self.plan.steps) {
            let path = self.plan.destination.root.join(entry.path());
            match (&entry.kind, *step) {
                (_, Step::Differs) => self.tally.differing.push(shown(entry.path())),
                (Kind::Folder { mode }, Step::Make { replace, .. }) => {
                    if replace {
                        fs::remove_file(&path).map_err(cannot("replace", &path))?;
                    }
                    make_folder(&path, *mode).map_err(cannot("create", &path))?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn write_files(
        &mut self,
        pieces: &Receiver<Piece>,
        finished: SyncSender<Finished<'a>>,
    ) -> Result<()> {
        let destination = &self.plan.destination;
        for (index, path, file) in self.manifest.files() {
            let (step, target) = (self.plan.steps[index], destination.root.join(path));
            let (mut draft, mut differs) = (None, false);
            if let Step::Make { .. } = step {
                draft = Some(self.open_draft(path)?);
            }
            for (offset, length) in spans(file.bytes) {
                let mut block = match pieces.recv()? {
                    Piece::New(block) => block,
                    piece => {
                        differs |= matches!(piece, Piece::Differs);
                        continue;
                    }
                };
                if !block.is_intact() {
                    let cause = format!("a block of {} was damaged on its way", shown(&target));
                    let next = "run again with --checksum, which names the cable and sends again";
                    bail!(Diagnostic::new(cause, next));
                }
                let draft = match &draft {
                    Some(draft) => draft,
                    None => draft.insert(self.draft_from_old(path, file)?),
                };
                draft
                    .write_all_at(block.bytes(), offset)
                    .map_err(cannot("write", &target))?;
                self.tally.written_bytes += length as u64;
            }
            match (draft, step) {
                (Some(draft), Step::Make { replace, .. } | Step::Compare { replace }) => {
                    self.tally.copied += 1;
                    // The publisher has the reason.
                    ensure!(finished.send((draft, path, file, replace)).is_ok());
                }
                _ if differs => self.tally.differing.push(shown(path)),
                (_, Step::Compare { .. }) => {
                    self.tally.skipped += 1;
                    let _ = fs::remove_file(destination.draft(path));
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn open_draft(&self, path: &Path) -> Result<File> {
        let draft = self.plan.destination.draft(path);
        // A run that was killed at the last step leaves a link, or a file that is read-only.
        let _ = match draft.is_symlink() {
            true => fs::remove_file(&draft),
            false => fs::set_permissions(&draft, Permissions::from_mode(0o600)),
        };
        open_private(&draft).map_err(cannot("write", &self.plan.destination.root.join(path)))
    }

    /// Starts the replacement of a file as a copy of it, to which only the differences are written.
    fn draft_from_old(&self, path: &Path, file: FileInfo) -> Result<File> {
        let destination = &self.plan.destination;
        destination.require_room(destination.disk()?, file.bytes)?;
        let (old, mut draft) = (destination.root.join(path), self.open_draft(path)?);
        let copied = File::open(&old).and_then(|mut old| io::copy(&mut old, &mut draft));
        copied.map(|_| draft).map_err(cannot("replace", &old))
    }

    fn make_links(&mut self) -> Result<()> {
        let destination = &self.plan.destination;
        for (entry, step) in self.manifest.entries.iter().zip(&self.plan.steps) {
            match (&entry.kind, *step) {
                (Kind::Link { .. }, Step::Keep) => self.tally.skipped += 1,
                (Kind::Link { target }, Step::Make { replace, .. }) => {
                    let draft = destination.draft(entry.path());
                    let path = destination.root.join(entry.path());
                    let _ = fs::remove_file(&draft);
                    let made =
                        symlink(target, &draft).and_then(|()| rename(&draft, &path, replace));
                    made.map_err(cannot("create", &path))?;
                    self.tally.copied += 1;
                }
                _ => {}
            }
        }
        Ok(())
    }
}

fn publish(plan: &Plan, (draft, path, file, replace): Finished) -> Result<()> {
    let target = plan.destination.root.join(path);
    let publish = || {
        draft.set_len(file.bytes)?;
        // Not `sync_all`, which on macOS also empties the drive's cache, for every file.
        rustix::fs::fsync(&draft)?;
        // Some file systems keep neither.
        let _ = draft.set_permissions(Permissions::from_mode(file.mode));
        let _ = draft.set_modified(SystemTime::UNIX_EPOCH + file.modified);
        rename(&plan.destination.draft(path), &target, replace)
    };
    publish().map_err(cannot("write", &target))
}

/// A name may have been taken since the plan was made, if only by one that differs in case.
fn rename(draft: &Path, target: &Path, replace: bool) -> io::Result<()> {
    match !replace && target.symlink_metadata().is_ok() {
        true => Err(io::ErrorKind::AlreadyExists.into()),
        false => fs::rename(draft, target),
    }
}

#[test]
fn a_damaged_block_never_reaches_the_destination() {
    use super::destination::{Claim, Destination};

    let (source, root) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    fs::write(source.path().join("weights"), "right").unwrap();
    let places = super::place::Places::new(source.path(), None).unwrap();
    let manifest = Manifest::of(&places.source().unwrap()).unwrap();
    let Ok(Claim::Own(destination)) = Destination::claim(root.path(), 0o755, 1, 0) else {
        panic!("the folder is new");
    };
    let plan = Plan::new(destination, &manifest, false).unwrap();
    let deliver = |bytes: &[u8]| {
        let mut block = Block::new(5, xxhash_rust::xxh3::xxh3_128(b"right"));
        block.bytes().copy_from_slice(bytes);
        let (sender, pieces) = mpsc::channel();
        sender.send(Piece::New(block)).unwrap();
        let error = Writer::run(&plan, &manifest, pieces).err();
        (
            error.map(|error| error.to_string()),
            fs::read(root.path().join("weights")).ok(),
        )
    };
    let (error, file) = deliver(b"wrong");
    assert!(error.unwrap().contains("damaged on its way") && file.is_none());
    assert_eq!(deliver(b"right"), (None, Some(b"right".into())));
}
