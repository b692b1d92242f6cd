//! What the ranks print, as whole lines, and which of those are worth logging.

use boltmesh_launch::wire::Stream;

const MAX_LOG_LINE_BYTES: usize = 16 << 10;

#[derive(Clone, Default)]
struct Printer {
    /// The unfinished line of each stream.
    partial: [Vec<u8>; 2],
    /// While its lines are those of the library's error: whether that is the job's first.
    in_error: Option<bool>,
}

pub struct Output {
    ranks: Vec<Printer>,
    /// The first error that the library printed. It is only shown: events decide who is blamed.
    pub library_error: Option<String>,
}

impl Output {
    pub fn new(ranks: usize) -> Self {
        Self {
            ranks: vec![Printer::default(); ranks],
            library_error: None,
        }
    }

    /// The lines that these bytes complete.
    pub fn complete(&mut self, rank: usize, stream: Stream, bytes: &[u8]) -> String {
        let text = &mut self.ranks[rank].partial[stream as usize];
        let last = bytes.iter().rposition(|&byte| byte == b'\n');
        let end = last.map(|at| text.len() + at + 1);
        text.extend(bytes);
        let is_endless = stream == Stream::Stderr && text.len() > MAX_LOG_LINE_BYTES;
        let Some(end) = end.or(is_endless.then_some(text.len())) else {
            return String::new();
        };
        let rest = text.split_off(end);
        String::from_utf8_lossy(&std::mem::replace(text, rest)).into_owned()
    }

    /// Every rank prints the library's error, and also when the ranks are stopped on purpose.
    pub fn is_news(&mut self, rank: usize, line: &str, is_meant_to_end: bool) -> bool {
        let in_error = &mut self.ranks[rank].in_error;
        *in_error = in_error.filter(|_| line.starts_with("  "));
        if let Some(cause) = line.strip_prefix("boltmesh: error: ") {
            let is_first = self.library_error.is_none() && !is_meant_to_end;
            *in_error = Some(is_first);
            if is_first {
                self.library_error = Some(cause.into());
            }
        } else if let (Some(true), Some(error)) = (*in_error, &mut self.library_error)
            && line.starts_with("  next: ")
        {
            *error += &format!("\n{line}");
        }
        in_error.unwrap_or(!line.trim().is_empty())
    }
}

pub fn without_name(line: &str) -> &str {
    line.strip_prefix("boltmesh: ").unwrap_or(line)
}
