//! The commands that only advise. The figures of `plan` and `cabling` are tested in `boltmesh-sizing` and `tests/plan`.

mod cabling;
mod check;
mod checkpoint;
mod plan;

use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

/// A folder that is also the home of the commands run in it, from which no hub can be reached.
struct Desk {
    folder: TempDir,
    variables: Vec<(&'static str, String)>,
}

impl Desk {
    fn new() -> Self {
        Self {
            folder: tempfile::tempdir().unwrap(),
            variables: vec![("HF_HUB_OFFLINE", "1".into())],
        }
    }

    fn write(&self, name: &str, text: impl ToString) {
        let path = self.folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text.to_string()).unwrap();
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_boltmesh"));
        command
            .args(line.split(' '))
            .current_dir(&self.folder)
            .env_clear()
            .env("HOME", self.folder.path())
            .env("PATH", "/usr/bin:/bin")
            .envs(self.variables.clone());
        command
    }

    /// The status and all the output.
    fn run(&self, line: &str) -> (i32, String) {
        let output = self.command(line).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        (output.status.code().unwrap(), text)
    }

    fn json(&self, line: &str) -> Value {
        let (status, text) = self.run(&format!("{line} --json"));
        assert_eq!(status, 0, "{text}");
        serde_json::from_str(&text).unwrap()
    }

    #[track_caller]
    fn expect(&self, line: &str, status: i32, part: &str) {
        let (actual, text) = self.run(line);
        assert!(
            actual == status && text.contains(part) && !text.contains('\x1b'),
            "{line}: {actual}: {text}"
        );
    }
}
