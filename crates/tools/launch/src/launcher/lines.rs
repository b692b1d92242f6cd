//! Merges several streams into one, keeping lines whole. No I/O and no clock: both are passed in.
//!
//! A finished line goes out at once. An unfinished one, such as a prompt or streamed tokens, goes
//! out shortly after, and its source then has the floor. Others wait for it to end its line; if
//! that takes too long, the line is ended for it.

use std::time::Duration;

/// How long an unfinished line is held, in case its end is about to come.
const SETTLE: Duration = Duration::from_millis(50);
/// How long output waits for the floor.
const FLOOR_TIMEOUT: Duration = Duration::from_secs(1);
/// A source that holds this much should send no more for now.
const FULL_BYTES: usize = 128 << 10;

#[derive(Default)]
struct Source {
    prefix: String,
    held: Vec<u8>,
    /// When the oldest held byte arrived.
    since: Duration,
    ended: bool,
}

impl Source {
    /// The length of the finished lines.
    fn lines_bytes(&self) -> usize {
        self.held
            .iter()
            .rposition(|&byte| byte == b'\n')
            .map_or(0, |at| at + 1)
    }

    /// The length of all but a character whose rest is yet to come.
    fn text_bytes(&self) -> usize {
        let is_cut = |&start: &usize| {
            let error = std::str::from_utf8(&self.held[start..]).err();
            error.is_some_and(|error| error.valid_up_to() == 0 && error.error_len().is_none())
        };
        let length = self.held.len();
        (length.saturating_sub(3)..length)
            .find(is_cut)
            .filter(|_| !self.ended)
            .unwrap_or(length)
    }
}

pub struct Merger {
    sources: Vec<Source>,
    /// Whose line the output ends in the middle of.
    floor: Option<usize>,
}

impl Merger {
    /// One source for each prefix.
    pub fn new(prefixes: impl IntoIterator<Item = String>) -> Self {
        let source = |prefix| Source {
            prefix,
            ..Source::default()
        };
        Self {
            sources: prefixes.into_iter().map(source).collect(),
            floor: None,
        }
    }

    pub fn push(&mut self, source: usize, bytes: &[u8], now: Duration) {
        let source = &mut self.sources[source];
        if source.text_bytes() == 0 {
            source.since = now;
        }
        source.held.extend_from_slice(bytes);
    }

    pub fn end(&mut self, source: usize) {
        self.sources[source].ended = true;
    }

    pub fn is_full(&self, source: usize) -> bool {
        self.sources[source].held.len() >= FULL_BYTES
    }

    /// When [`take`](Self::take) will have more, if nothing arrives first.
    pub fn next_due(&self) -> Option<Duration> {
        (0..self.sources.len())
            .filter_map(|index| Some(self.offer(index)?.0))
            .min()
    }

    /// The output that is due.
    pub fn take(&mut self, now: Duration) -> Vec<u8> {
        let mut output = Vec::new();
        loop {
            let offers =
                (0..self.sources.len()).filter_map(|index| Some((self.offer(index)?, index)));
            // The floor's own source comes first, since that may end its line.
            let due = offers.filter(|((due, _), _)| *due <= now);
            let Some(((_, length), index)) =
                due.min_by_key(|&((due, _), index)| (Some(index) != self.floor, due))
            else {
                return output;
            };
            if self.floor.take_if(|floor| *floor != index).is_some() {
                output.push(b'\n');
            }
            let source = &mut self.sources[index];
            for line in source.held[..length].split_inclusive(|&byte| byte == b'\n') {
                if self.floor.is_none() {
                    output.extend_from_slice(source.prefix.as_bytes());
                }
                output.extend_from_slice(line);
                self.floor = (!line.ends_with(b"\n")).then_some(index);
            }
            source.held.drain(..length);
            source.since = now;
        }
    }

    /// When a source may next write, and how many bytes.
    fn offer(&self, index: usize) -> Option<(Duration, usize)> {
        let source = &self.sources[index];
        let lines_bytes = source.lines_bytes();
        let length = if lines_bytes > 0 {
            lines_bytes
        } else {
            source.text_bytes()
        };
        let due = match self.floor {
            Some(floor) if floor == index => Duration::ZERO,
            Some(floor) if !self.sources[floor].ended => source.since + FLOOR_TIMEOUT,
            _ if lines_bytes > 0 || source.ended => Duration::ZERO,
            _ => source.since + SETTLE,
        };
        (length > 0).then_some((due, length))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plays (milliseconds, source, bytes), and returns what went out at each.
    fn play(steps: &[(u64, usize, &[u8])]) -> Vec<String> {
        let mut merger = Merger::new(["[0] ".into(), "[1] ".into()]);
        let step = |&(ms, source, bytes): &(u64, usize, &[u8])| {
            merger.push(source, bytes, Duration::from_millis(ms));
            merger
                .take(Duration::from_millis(ms))
                .escape_ascii()
                .to_string()
        };
        steps.iter().map(step).collect()
    }

    #[test]
    fn a_line_written_in_pieces_comes_out_whole() {
        let output = play(&[
            (0, 0, b"a"),
            (1, 1, b"x\ny"),
            (2, 0, b"b\n"),
            (3, 1, b"z\n"),
        ]);
        assert_eq!(output, ["", r"[1] x\n", r"[0] ab\n", r"[1] yz\n"]);
    }

    #[test]
    fn tokens_stream_while_another_rank_waits_for_the_end_of_the_line() {
        let output = play(&[
            (0, 0, b"a"),
            (50, 0, b""),
            (60, 1, b"x\n"),
            (70, 0, b"b"),
            (900, 0, b"\nc"),
        ]);
        assert_eq!(output, ["", "[0] a", "", "b", r"\n[1] x\n"]);
    }

    #[test]
    fn a_prompt_does_not_hold_others_up_for_long() {
        let output = play(&[
            (0, 0, b"> "),
            (50, 0, b""),
            (50, 1, b"x\n"),
            (1049, 1, b""),
            (1050, 1, b""),
            (1060, 0, b"a\n"),
        ]);
        assert_eq!(output, ["", "[0] > ", "", "", r"\n[1] x\n", r"[0] a\n"]);
    }

    #[test]
    fn half_a_character_waits_and_other_bytes_pass() {
        let output = play(&[
            (0, 0, b"\xff\xf0\x9f"),
            (50, 0, b""),
            (5000, 0, b"\x98"),
            (9000, 0, b"\x80\xf0x"),
        ]);
        assert_eq!(output, ["", r"[0] \xff", "", r"\xf0\x9f\x98\x80\xf0x"]);
    }

    #[test]
    fn nothing_is_due_for_half_a_character_until_its_source_ends() {
        let mut merger = Merger::new([String::new(), String::new()]);
        merger.push(0, b"\xc3", Duration::ZERO);
        assert_eq!(merger.next_due(), None);
        merger.end(0);
        assert_eq!(merger.take(Duration::ZERO), b"\xc3");
        merger.push(1, b"x\n", Duration::ZERO);
        assert_eq!(merger.take(Duration::ZERO), b"\nx\n");
    }
}
