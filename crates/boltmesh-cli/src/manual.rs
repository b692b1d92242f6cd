//! `boltmesh completions` and `boltmesh man`, both made from the definition of the command line.

use std::io;
use std::process::ExitCode;

use clap::builder::ValueHint;
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};

const EXIT_STATUS: &str = "0 if all is well or there are only warnings, 1 if the command found a \
    problem or failed, and 2 for wrong usage. A job that fails exits as its failed rank did.";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print a shell's completion script
    #[command(after_help = "Examples:
  echo 'autoload -U compinit; compinit; source <(boltmesh completions zsh)' >> ~/.zshrc
  echo 'eval \"$(boltmesh completions bash)\"' >> ~/.bashrc
  boltmesh completions fish > ~/.config/fish/completions/boltmesh.fish")]
    Completions {
        /// The shell that is to run it
        shell: Shell,
    },
    /// Print the man page, which covers every command
    #[command(after_help = "Example:\n  boltmesh man > boltmesh.1 && man ./boltmesh.1")]
    Man,
}

impl Command {
    pub fn run(self, cli: &clap::Command) -> anyhow::Result<ExitCode> {
        let text = match self {
            Self::Completions { shell } => completions(cli, shell),
            Self::Man => man_page(cli)?,
        };
        boltmesh_output::print(text)?;
        Ok(ExitCode::SUCCESS)
    }
}

fn public_commands(cli: &clap::Command) -> impl Iterator<Item = &clap::Command> {
    cli.get_subcommands()
        .filter(|command| !command.is_hide_set())
}

fn completions(cli: &clap::Command, shell: Shell) -> String {
    let hint = |arg: clap::Arg| {
        let name = arg.get_value_names().and_then(<[_]>::first);
        match name.map_or("", |name| name.as_str()) {
            "DIR" => arg.value_hint(ValueHint::DirPath),
            // Its type is not a path, and without a hint some shells offer no file.
            name if name.ends_with("|FILE") => arg.value_hint(ValueHint::FilePath),
            name if name.starts_with("A,B") => arg.value_hint(ValueHint::Hostname),
            _ => arg,
        }
    };
    // The generators would offer hidden commands too.
    let commands = public_commands(cli).map(|command| command.clone().mut_args(hint));
    let mut public = clap::Command::new(env!("CARGO_BIN_NAME"))
        .version(env!("CARGO_PKG_VERSION"))
        .subcommands(commands);
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut public, cli.get_name(), &mut script);
    String::from_utf8_lossy(&script).into_owned()
}

/// One page, since a command's own page could not be found unless it were installed.
fn man_page(cli: &clap::Command) -> io::Result<String> {
    let mut cli = cli.clone().disable_help_subcommand(true);
    cli.build();
    let mut page = Vec::new();
    let man = Man::new(cli.clone()).title("BOLTMESH");
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    let mut roff = Roff::new();
    roff.control("SH", ["SYNOPSIS"]).text([usage(&cli)]);
    roff.control("SH", ["COMMANDS"]);
    for command in public_commands(&cli) {
        let about = command.get_about().unwrap_or_default().to_string();
        roff.control("TP", [])
            .text([bold(command.get_name())])
            .text([roman(about)]);
    }
    roff.to_writer(&mut page)?;
    for command in public_commands(&cli) {
        page.extend(section(command)?.into_bytes());
    }
    let mut roff = Roff::new();
    roff.control("SH", ["EXIT STATUS"])
        .text([roman(EXIT_STATUS)]);
    roff.to_writer(&mut page)?;
    Ok(String::from_utf8_lossy(&page).into_owned())
}

fn usage(command: &clap::Command) -> clap_mangen::roff::Inline {
    let usage = command.clone().render_usage().to_string();
    bold(usage.trim_start_matches("Usage: "))
}

/// A command's description, options and examples.
fn section(command: &clap::Command) -> io::Result<String> {
    let about = command.get_long_about().or(command.get_about());
    let mut head = Roff::new();
    head.control("SH", [command.get_name().to_uppercase().as_str()])
        .text([usage(command)])
        .control("PP", [])
        .text([roman(about.unwrap_or_default().to_string())]);
    let mut options = Vec::new();
    Man::new(command.clone()).render_options_section(&mut options)?;
    let options = String::from_utf8_lossy(&options).replace("\n.SH ", "\n.SS ");
    let examples = command.get_after_long_help().or(command.get_after_help());
    let mut tail = Roff::new();
    tail.control("PP", [])
        .control("nf", [])
        .text([roman(examples.unwrap_or_default().to_string())])
        .control("fi", []);
    Ok(head.render() + &options + &tail.render())
}

#[cfg(test)]
mod tests {
    use clap::{CommandFactory, ValueEnum};

    use super::*;
    use crate::Cli;

    /// What bash offers for the last of `words`.
    fn offered(words: &[&str]) -> String {
        let script = completions(&Cli::command(), Shell::Bash)
            + r#"COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
                 _boltmesh "$1" "${COMP_WORDS[COMP_CWORD]}" "${COMP_WORDS[COMP_CWORD - 1]}"
                 printf %s "${COMPREPLY[*]}""#;
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, script).unwrap();
        let mut bash = std::process::Command::new("bash");
        let output = bash.arg(file.path()).args(words).output().unwrap();
        String::from_utf8(output.stdout).unwrap()
    }

    #[test]
    fn bash_completes_commands_flags_and_values() {
        assert_eq!(offered(&["boltmesh", "disc"]), "discover");
        assert_eq!(offered(&["boltmesh", "discover", "--au"]), "--auto-setup");
        assert_eq!(offered(&["boltmesh", "run", "--link", "v"]), "virtual");
    }

    #[test]
    fn nothing_hidden_is_shown_and_nothing_public_is_left_out() {
        let cli = Cli::command();
        let page = man_page(&cli).unwrap().replace("\\-", "-");
        let scripts = Shell::value_variants().iter();
        let scripts = scripts.map(|&shell| completions(&cli, shell));
        for text in scripts.chain([page.clone()]) {
            for command in cli.get_subcommands() {
                let name = command.get_name();
                let mut words = text.split(|c: char| !c.is_alphanumeric() && !"_-".contains(c));
                assert_eq!(
                    words.any(|word| word == name),
                    !command.is_hide_set(),
                    "{name}"
                );
            }
        }
        for command in public_commands(&cli) {
            let heading = format!("\n.SH {}\n", command.get_name().to_uppercase());
            let (_, rest) = page.split_once(&heading).unwrap();
            let (section, _) = rest.split_once("\n.SH ").unwrap();
            assert!(section.contains("Example"), "{heading} has no example");
            let options = command.get_arguments().filter(|arg| !arg.is_hide_set());
            for long in options.filter_map(clap::Arg::get_long) {
                assert!(section.contains(&format!("--{long}")), "{heading} {long}");
            }
        }
    }
}
