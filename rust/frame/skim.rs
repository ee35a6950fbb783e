//! Finds the depth and id of a message that cannot be parsed or kept, in constant memory.

use jiter::Jiter;

use super::envelope::{id, string};
use super::{Fault, Frame, Id};

/// The longest key or id that is read, as JSON text.
const MAX_TOKEN: usize = 1024;

#[derive(Default)]
pub struct Skim {
    pub deepest: usize,
    depth: usize,
    in_string: bool,
    escaped: bool,
    /// The bracket that opened the outermost value, and whether that value has ended.
    opener: u8,
    closed: bool,
    /// The top-level key or value being passed, without anything nested in it.
    token: Vec<u8>,
    at_id: bool,
    id: Vec<u8>,
    has_method: bool,
    has_outcome: bool,
}

impl Skim {
    pub fn of(bytes: &[u8]) -> Self {
        let mut skim = Self::default();
        skim.feed(bytes);
        skim
    }

    pub fn feed(&mut self, mut bytes: &[u8]) {
        while !self.closed && !bytes.is_empty() {
            let plain = match self.in_string && !self.escaped {
                true => memchr::memchr2(b'"', b'\\', bytes).unwrap_or(bytes.len()),
                false => 0,
            };
            self.keep(&bytes[..plain]);
            let Some((&byte, rest)) = bytes[plain..].split_first() else {
                return;
            };
            self.step(byte);
            bytes = rest;
        }
    }

    /// The id goes with the fault only if a whole object gave it and that object is no response,
    /// whose id would be one of our own.
    pub fn refuse(&self, fault: Fault) -> Frame<'static> {
        let answerable =
            self.opener == b'{' && self.closed && (self.has_method || !self.has_outcome);
        let id = json(&self.id).filter(|_| answerable).and_then(id);
        let owned = id.map(|id| match id {
            Id::Integer(digits) => Id::Integer(digits.into_owned().into()),
            Id::Text(text) => Id::Text(text.into_owned().into()),
        });
        Frame::Fault(owned, fault)
    }

    fn step(&mut self, byte: u8) {
        if self.in_string {
            self.in_string = self.escaped || byte != b'"';
            self.escaped = !self.escaped && byte == b'\\';
            return self.keep(&[byte]);
        }
        match (byte, self.depth) {
            (b'{' | b'[', depth) => {
                if depth == 0 {
                    self.opener = byte;
                }
                self.depth += 1;
                self.deepest = self.deepest.max(self.depth);
            }
            (b'}' | b']', 2..) => self.depth -= 1,
            (b'}' | b']' | b',', 1) => {
                self.closed = byte != b',';
                if std::mem::take(&mut self.at_id) {
                    std::mem::swap(&mut self.id, &mut self.token);
                }
                self.token.clear();
            }
            (b':', 1) => {
                let key = json(&self.token).and_then(string);
                self.at_id = key.as_deref() == Some("id");
                self.has_method |= key.as_deref() == Some("method");
                self.has_outcome |= matches!(key.as_deref(), Some("result" | "error"));
                self.token.clear();
            }
            _ => {
                self.in_string = byte == b'"';
                self.keep(&[byte]);
            }
        }
    }

    fn keep(&mut self, bytes: &[u8]) {
        if self.depth == 1 {
            let room = MAX_TOKEN + 1 - self.token.len();
            self.token
                .extend_from_slice(&bytes[..bytes.len().min(room)]);
        }
    }
}

/// A token that is whole and well-formed, without the space around it.
fn json(token: &[u8]) -> Option<&str> {
    if token.len() > MAX_TOKEN {
        return None;
    }
    let mut jiter = Jiter::new(token);
    jiter.next_skip().and_then(|()| jiter.finish()).ok()?;
    std::str::from_utf8(token.trim_ascii()).ok()
}
