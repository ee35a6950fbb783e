//! Output frames. Each message is valid JSON, and is written with nothing in it that ends a line.

use memchr::{memchr2, memchr2_iter};

/// Line breaks to some readers. In valid JSON they can only be inside a string.
const ESCAPES: [(&str, &str); 3] = [
    ("\u{85}", "\\u0085"),
    ("\u{2028}", "\\u2028"),
    ("\u{2029}", "\\u2029"),
];

/// Messages to be written a line each. The size comes first, so that the caller allocates only once.
pub struct Output<'a> {
    head: &'a [u8],
    messages: &'a [&'a [u8]],
    tail: &'a [u8],
}

impl<'a> Output<'a> {
    pub fn lines(messages: &'a [&'a [u8]]) -> Self {
        Self {
            head: b"",
            messages,
            tail: b"",
        }
    }

    pub fn event(message: &'a [&'a [u8]; 1]) -> Self {
        Self {
            head: b"event: message\ndata: ",
            messages: message,
            tail: b"\n",
        }
    }

    pub fn size(&self) -> usize {
        let growth = |message| breaks(message).map(|(_, raw, escape)| escape.len() - raw.len());
        let lines = self
            .messages
            .iter()
            .map(|message| message.len() + growth(message).sum::<usize>() + 1);
        self.head.len() + lines.sum::<usize>() + self.tail.len()
    }

    /// Fills `out`, which is `size()` bytes long.
    pub fn write(&self, out: &mut [u8]) {
        let mut end = put(out, 0, self.head);
        for message in self.messages {
            let (mut checked, mut copied) = (end, 0);
            for (at, raw, escape) in breaks(message) {
                end = put(out, end, &message[copied..at]);
                end = put(out, end, escape.as_bytes());
                copied = at + raw.len();
            }
            end = put(out, end, &message[copied..]);
            // CR and LF can only be space between tokens.
            while let Some(offset) = memchr2(b'\r', b'\n', &out[checked..end]) {
                checked = put(out, checked + offset, b" ");
            }
            end = put(out, end, b"\n");
        }
        put(out, end, self.tail);
    }
}

fn breaks(message: &[u8]) -> impl Iterator<Item = (usize, &'static str, &'static str)> {
    memchr2_iter(0xC2, 0xE2, message).filter_map(|at| {
        let (raw, escape) = ESCAPES
            .into_iter()
            .find(|(raw, _)| message[at..].starts_with(raw.as_bytes()))?;
        Some((at, raw, escape))
    })
}

fn put(out: &mut [u8], at: usize, bytes: &[u8]) -> usize {
    out[at..at + bytes.len()].copy_from_slice(bytes);
    at + bytes.len()
}
