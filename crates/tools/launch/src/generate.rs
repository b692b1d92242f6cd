//! Recognises `mlx_lm.generate` as the launcher's own program. Only then are all ranks known to
//! have the same arguments, so only then may the import hook split its model.

use std::ffi::OsString;
use std::path::Path;

use boltmesh_output::warn;

/// Whether `words`, a program and its arguments, run `mlx_lm.generate` under the import hook.
pub fn is_program(words: &[OsString]) -> bool {
    if !is_python(file_name(&words[0])) {
        return is_script(words);
    }
    let Some((switches, target)) = python_target(words) else {
        return false;
    };
    let is_generate = match target {
        Target::Script(at) => is_script(&words[at..]),
        Target::Module(at, "mlx_lm") => words.get(at + 1).is_some_and(|word| word == "generate"),
        Target::Module(_, module) => module == "mlx_lm.generate",
    };
    match switches.chars().find(|switch| "EIS".contains(*switch)) {
        Some(switch) if is_generate => {
            warn(format_args!(
                "python -{switch} skips the import hook, so every rank runs the whole model\n  \
                 next: leave -{switch} out"
            ));
            false
        }
        _ => is_generate,
    }
}

/// What Python runs, and the index of the word that names it.
enum Target<'a> {
    Script(usize),
    Module(usize, &'a str),
}

/// Reads Python's own options: those of one letter that take no value, and what follows them.
fn python_target(words: &[OsString]) -> Option<(String, Target<'_>)> {
    let (mut switches, mut at) = (String::new(), 1);
    loop {
        let word = words.get(at)?.to_str().unwrap_or_default();
        let letters = match word.strip_prefix('-') {
            None | Some("") => return Some((switches, Target::Script(at))),
            Some("-") => return Some((switches, Target::Script(at + 1))),
            Some("-check-hash-based-pycs") => {
                at += 2;
                continue;
            }
            Some(long) if long.starts_with('-') => return None,
            Some(letters) => letters,
        };
        let plain = letters.find(['c', 'm', 'W', 'X']).unwrap_or(letters.len());
        switches += &letters[..plain];
        if let Some((option, mut value)) = letters[plain..].split_at_checked(1) {
            if value.is_empty() {
                at += 1;
                value = words.get(at)?.to_str().unwrap_or_default();
            }
            match option {
                "c" => return None,
                "m" => return Some((switches, Target::Module(at, value))),
                _ => {}
            }
        }
        at += 1;
    }
}

fn is_script(words: &[OsString]) -> bool {
    match words.first().map(file_name) {
        Some("mlx_lm.generate") => true,
        Some("mlx_lm") => words.get(1).is_some_and(|word| word == "generate"),
        _ => false,
    }
}

/// `python`, `python3.13t`, or the `Python` of a macOS framework.
pub(crate) fn is_python(name: &str) -> bool {
    let version = name.strip_prefix("python").or(name.strip_prefix("Python"));
    version.is_some_and(|rest| rest.is_empty() || rest.starts_with('3'))
}

fn file_name(word: &OsString) -> &str {
    let name = Path::new(word).file_name();
    name.and_then(|name| name.to_str()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_recognised(line: &str) -> bool {
        is_program(&line.split(' ').map(OsString::from).collect::<Vec<_>>())
    }

    #[test]
    fn each_way_to_start_it_is_recognised() {
        for line in [
            "mlx_lm.generate --model m",
            "/a/bin/mlx_lm.generate",
            "./mlx_lm generate",
            "python -m mlx_lm generate",
            "python -m mlx_lm.generate",
            "python -Bum mlx_lm.generate -m 5",
            "python -ummlx_lm.generate",
            "/a/python3.13t -u -X dev -Wignore -m mlx_lm generate",
            "python3 --check-hash-based-pycs never -- bin/mlx_lm.generate",
        ] {
            assert!(is_recognised(line), "{line}");
        }
    }

    #[test]
    fn other_programs_are_not_taken_for_it() {
        for line in [
            "mlx_lm",
            "mlx_lm chat generate",
            "mlx_lm.server",
            "sh -c mlx_lm.generate",
            "pythonic -m mlx_lm.generate",
            "python",
            "python -m",
            "python -umlx_lm.generate",
            "python --",
            "python - -m mlx_lm.generate",
            "python -c pass -m mlx_lm.generate",
            "python -W -m mlx_lm.server",
            "python script.py -m mlx_lm.generate",
            "python -m pdb -m mlx_lm.generate",
            "python -I -m mlx_lm generate",
        ] {
            assert!(!is_recognised(line), "{line}");
        }
    }
}
