//! Output frames. Each message is valid JSON, and is written with nothing in it that ends a line.

use std::sync::LazyLock;

use aho_corasick::{AhoCorasick, MatchKind};

/// In valid JSON, CR and LF can only be space between tokens, and the others only inside a string.
const BREAKS: [(&str, &str); 5] = [
    ("\n", " "),
    ("\r", " "),
    ("\u{85}", "\\u0085"),
    ("\u{2028}", "\\u2028"),
    ("\u{2029}", "\\u2029"),
];

static FINDER: LazyLock<AhoCorasick> = LazyLock::new(|| {
    AhoCorasick::builder()
        .match_kind(MatchKind::LeftmostFirst)
        .build(BREAKS.map(|(raw, _)| raw))
        .expect("five short patterns fit any automaton")
});

pub fn lines(messages: &[&[u8]]) -> Vec<u8> {
    let mut out = Vec::with_capacity(messages.iter().map(|message| message.len() + 1).sum());
    for message in messages {
        write_line(message, &mut out);
    }
    out
}

pub fn event(message: &[u8]) -> Vec<u8> {
    const HEAD: &[u8] = b"event: message\ndata: ";
    let mut out = Vec::with_capacity(HEAD.len() + message.len() + 2);
    out.extend_from_slice(HEAD);
    write_line(message, &mut out);
    out.push(b'\n');
    out
}

fn write_line(message: &[u8], out: &mut Vec<u8>) {
    FINDER.replace_all_with_bytes(message, out, |found, _, out| {
        out.extend_from_slice(BREAKS[found.pattern().as_usize()].1.as_bytes());
        true
    });
    out.push(b'\n');
}
