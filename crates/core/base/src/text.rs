//! Wording shared by messages, and the taming of text that came from outside.

/// Replaces what could move a terminal's cursor or reorder a line with visible escapes.
pub fn printable(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for c in text.chars() {
        let invisible = matches!(
            c,
            '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
                | '\u{feff}' | '\u{fffe}' | '\u{ffff}'
        );
        if c.is_control() || invisible {
            out.extend(c.escape_default());
        } else {
            out.push(c);
        }
    }
    out
}

/// Outside text in double quotes, printable and cut to a length that suits a message.
pub fn quoted(text: &str) -> String {
    let shown: String = text.chars().take(60).collect();
    let ellipsis = if shown.len() < text.len() { "..." } else { "" };
    format!("\"{}{ellipsis}\"", printable(&shown))
}

/// "1 cable", "2 cables".
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// "a", "a and b", "a, b and c".
pub fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    match items.split_last() {
        Some((last, rest)) if !rest.is_empty() => format!("{} and {last}", rest.join(", ")),
        _ => items.concat(),
    }
}

/// A size in the largest unit that divides it, so that sizes which differ read differently.
pub fn exact_size(bytes: u64) -> String {
    let (shift, unit) = [(30, "GiB"), (20, "MiB"), (10, "KiB")]
        .into_iter()
        .find(|&(shift, _)| bytes != 0 && bytes.trailing_zeros() >= shift)
        .unwrap_or((0, "B"));
    format!("{} {unit}", bytes >> shift)
}

/// One word for a POSIX shell, whatever the text holds.
pub fn shell_word(text: &str) -> String {
    let quoter = shlex::Quoter::new().allow_nul(true);
    quoter
        .quote(text)
        .expect("only NUL is ever refused")
        .into_owned()
}

/// What a person types to run a shell command on a Mac.
pub fn command_on(host: &str, command: &str) -> String {
    if crate::Host::is_local(host) {
        return command.to_owned();
    }
    let terminal = if command.starts_with("sudo ") {
        " -t"
    } else {
        ""
    };
    let command = match command.contains(['&', '\'', '"', '\\']) {
        true => shell_word(command),
        false => command.to_owned(),
    };
    format!("ssh{terminal} {} {command}", shell_word(host))
}
