//! Output frames. Each message is valid JSON, and is written with nothing in it that ends a line.

use memchr::{memchr2, memchr2_iter};

/// Line breaks to some readers. In valid JSON they can only be inside a string.
const ESCAPES: [(&str, &str); 3] = [
    ("\u{85}", "\\u0085"),
    ("\u{2028}", "\\u2028"),
    ("\u{2029}", "\\u2029"),
];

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
    let mut checked = out.len();
    let mut copied = 0;
    for at in memchr2_iter(0xC2, 0xE2, message) {
        if let Some((raw, escape)) = ESCAPES
            .iter()
            .find(|(raw, _)| message[at..].starts_with(raw.as_bytes()))
        {
            out.extend_from_slice(&message[copied..at]);
            out.extend_from_slice(escape.as_bytes());
            copied = at + raw.len();
        }
    }
    out.extend_from_slice(&message[copied..]);
    // CR and LF can only be space between tokens.
    while let Some(offset) = memchr2(b'\r', b'\n', &out[checked..]) {
        checked += offset;
        out[checked] = b' ';
    }
    out.push(b'\n');
}
