//! Splits a byte stream into messages, by newline or by `Content-Length` header.

use super::envelope::{WRAPPING, parse, unwrapped};
use super::skim::Skim;
use super::{Fault, Frame};

const BAD_HEADERS: &str = "Expected JSON, or a valid Content-Length header and then a blank line";
const CUT_SHORT: &str = "The input ended before Content-Length bytes had arrived";

#[derive(Clone, Copy)]
enum Expect {
    Line,
    /// More headers, or the blank line after them. Holds the length, once it is given.
    Headers(Option<usize>),
    /// This many more bytes.
    Body(usize),
}

pub struct Framer {
    max_bytes: usize,
    expect: Expect,
    /// The start of an unfinished line or body. Past the limit, `skim` takes its place.
    held: Vec<u8>,
    skim: Option<Skim>,
}

impl Framer {
    pub fn new(max_bytes: usize) -> Self {
        Self {
            max_bytes,
            expect: Expect::Line,
            held: Vec::new(),
            skim: None,
        }
    }

    /// Emits each frame that `chunk` completes.
    pub fn feed(&mut self, mut chunk: &[u8], emit: &mut impl FnMut(Frame<'_>)) {
        loop {
            let end = match self.expect {
                Expect::Body(missing) => Some(missing).filter(|&missing| missing <= chunk.len()),
                _ => memchr::memchr(b'\n', chunk).map(|newline| newline + 1),
            };
            let Some(end) = end else {
                if let Expect::Body(missing) = &mut self.expect {
                    *missing -= chunk.len();
                }
                return self.hold(chunk);
            };
            self.complete(&chunk[..end], emit);
            chunk = &chunk[end..];
        }
    }

    /// Emits whatever the end of input completes or cuts short, and starts afresh.
    pub fn finish(&mut self, emit: &mut impl FnMut(Frame<'_>)) {
        if !matches!(self.expect, Expect::Body(_)) {
            self.complete(&[], emit);
        }
        if !matches!(self.expect, Expect::Line) {
            let skim = self.skim.take().unwrap_or_else(|| Skim::of(&self.held));
            emit(skim.refuse(Fault::Framing(CUT_SHORT)));
        }
        *self = Self::new(self.max_bytes);
    }

    fn hold(&mut self, bytes: &[u8]) {
        let fits = self.held.len() + bytes.len() <= self.max_bytes.saturating_add(WRAPPING);
        if fits && self.skim.is_none() {
            return self.held.extend_from_slice(bytes);
        }
        let held = std::mem::take(&mut self.held);
        self.skim.get_or_insert_with(|| Skim::of(&held)).feed(bytes);
    }

    /// Ends the current line or body with `tail`, which is not copied if it is the whole of it.
    fn complete(&mut self, tail: &[u8], emit: &mut impl FnMut(Frame<'_>)) {
        if self.held.is_empty() && self.skim.is_none() {
            return self.accept(tail, emit);
        }
        self.hold(tail);
        let held = std::mem::take(&mut self.held);
        match self.skim.take() {
            Some(skim) => self.deliver(skim.refuse(Fault::TooLarge(self.max_bytes)), emit),
            None => self.accept(&held, emit),
        }
    }

    fn accept(&mut self, whole: &[u8], emit: &mut impl FnMut(Frame<'_>)) {
        let line = unwrapped(whole);
        if matches!(self.expect, Expect::Body(_)) || line.len() > self.max_bytes {
            return self.deliver(parse(whole, self.max_bytes), emit);
        }
        let line = line.trim_ascii();
        match (header(line), self.expect) {
            (Some((name, value)), _) if name.eq_ignore_ascii_case(b"content-length") => {
                let length = std::str::from_utf8(value)
                    .ok()
                    .and_then(|value| value.parse().ok());
                self.expect = Expect::Headers(length);
            }
            (Some(_), Expect::Line) => self.expect = Expect::Headers(None),
            (Some(_), _) => {}
            _ if !line.is_empty() => self.deliver(parse(whole, self.max_bytes), emit),
            (_, Expect::Headers(Some(length))) => self.expect = Expect::Body(length),
            _ => self.expect_line(emit),
        }
    }

    fn deliver(&mut self, frame: Frame<'_>, emit: &mut impl FnMut(Frame<'_>)) {
        self.expect_line(emit);
        emit(frame);
    }

    /// Headers that led to no body were a bad frame of their own.
    fn expect_line(&mut self, emit: &mut impl FnMut(Frame<'_>)) {
        if let Expect::Headers(_) = std::mem::replace(&mut self.expect, Expect::Line) {
            emit(Frame::Fault(None, Fault::Framing(BAD_HEADERS)));
        }
    }
}

/// The name and value, if the line has the form of a header. No JSON text has.
fn header(line: &[u8]) -> Option<(&[u8], &[u8])> {
    let end = line
        .iter()
        .position(|&byte| !byte.is_ascii_alphanumeric() && byte != b'-')?;
    let value = line[end..].trim_ascii_start().strip_prefix(b":")?;
    line[0]
        .is_ascii_alphabetic()
        .then(|| (&line[..end], value.trim_ascii_start()))
}
