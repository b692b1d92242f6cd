//! `sw_vers`, `pmset` and `ps`.

use std::fmt;

/// A release of macOS.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OsVersion {
    /// Such as "26.3.1".
    pub product: String,
    /// Such as "25D2128".
    pub build: String,
    major_minor: (u32, u32),
}

impl OsVersion {
    /// Reads `sw_vers`.
    pub fn parse(text: &str) -> Option<Self> {
        let field = |key| {
            text.lines()
                .find_map(|line| Some(line.trim().strip_prefix(key)?.trim()))
        };
        let product = field("ProductVersion:")?;
        Some(Self {
            product: product.to_owned(),
            build: field("BuildVersion:").unwrap_or_default().to_owned(),
            major_minor: major_minor(product)?,
        })
    }

    /// Whether this is that release or a later one.
    pub fn at_least(&self, major: u32, minor: u32) -> bool {
        self.major_minor >= (major, minor)
    }
}

impl fmt::Display for OsVersion {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} ({})", self.product, self.build)
    }
}

/// The first two numbers of a version such as "26.3.1", "27" or "0.32rc1".
pub(crate) fn major_minor(version: &str) -> Option<(u32, u32)> {
    let words = version.split(|c: char| !c.is_ascii_digit());
    let mut numbers = words.map(|number| number.parse().ok());
    Some((numbers.next()??, numbers.next().flatten().unwrap_or(0)))
}

/// The `sleep` setting in `pmset -g`.
pub fn sleep_minutes(text: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == "sleep").then(|| words.next()?.parse().ok())?
    })
}

/// A process that competes with a new job for queue pairs and memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Process {
    /// Its id.
    pub pid: u32,
    /// Its program or module, without arguments, which may hold secrets.
    pub program: String,
    /// Whether it is exo, and not a rank.
    pub is_exo: bool,
}

/// Finds exo and ranks in `ps -axo pid,command`, given the ids of processes that have a rank
/// in their environment.
pub fn rivals(ps: &str, rank_pids: &str) -> Vec<Process> {
    fn base_name(path: &str) -> &str {
        path.rsplit('/').next().unwrap_or(path)
    }
    let rival = |line: &str| {
        let words: Vec<&str> = line.split_whitespace().collect();
        let (pid, command) = words.split_first()?;
        // What an interpreter runs says more than the interpreter.
        let is_runner = |word: &str| {
            let name = base_name(word).to_lowercase();
            name.starts_with("python") || ["uv", "run", "caffeinate"].contains(&name.as_str())
        };
        let mut rest = command
            .iter()
            .filter(|word| !word.starts_with('-'))
            .skip_while(|word| is_runner(word));
        let path = rest.next().or(command.first())?;
        let program = base_name(path);
        let is_exo = ["exo", "exo.main"].contains(&program.to_lowercase().as_str())
            || path.ends_with("exo/main.py")
            || command[0].to_lowercase().contains("/exo.app/");
        let is_rank = rank_pids.lines().any(|rank| rank == *pid)
            || program.starts_with("mlx_lm")
            || program == "mlx.launch"
            || (program == "boltmesh"
                && rest
                    .next()
                    .is_some_and(|verb| ["run", "serve", "bench", "compare"].contains(verb)));
        let pid = pid.parse().ok()?;
        (is_exo || is_rank).then(|| Process {
            pid,
            program: program.to_owned(),
            is_exo,
        })
    };
    ps.lines().filter_map(rival).collect()
}
