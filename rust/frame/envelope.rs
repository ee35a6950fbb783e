//! One whole message: its size, encoding, depth, syntax and envelope.

use std::borrow::Cow;

use jiter::{Jiter, JiterError, JiterResult, Peek};

use super::skim::Skim;
use super::{Fault, Frame, Id, MAX_BATCH, MAX_DEPTH, MAX_ID_DIGITS};

const BOM: &[u8] = b"\xEF\xBB\xBF";
/// The most that `unwrapped` removes.
pub const WRAPPING: usize = BOM.len() + 2;

/// Without a byte order mark and a line ending, which do not count towards the size limit.
pub fn unwrapped(message: &[u8]) -> &[u8] {
    let message = message.strip_prefix(BOM).unwrap_or(message);
    let message = message.strip_suffix(b"\n").unwrap_or(message);
    message.strip_suffix(b"\r").unwrap_or(message)
}

pub fn parse(message: &[u8], max_bytes: usize) -> Frame<'_> {
    let message = unwrapped(message);
    check(message, max_bytes).unwrap_or_else(|fault| Skim::of(message).refuse(fault))
}

fn check(message: &[u8], max_bytes: usize) -> Result<Frame<'_>, Fault> {
    if message.len() > max_bytes {
        return Err(Fault::TooLarge(max_bytes));
    }
    let text = std::str::from_utf8(message).map_err(|_| Fault::Encoding)?;
    if may_be_deep(message) && Skim::of(message).deepest > MAX_DEPTH {
        return Err(Fault::TooDeep);
    }
    let mut scanner = Scanner {
        text,
        jiter: Jiter::new(message),
    };
    scanner
        .message()
        .map_err(|JiterError { error_type, index }| {
            Fault::Syntax(format!("{error_type} at byte {index}"))
        })
}

/// Counting brackets is much cheaper than skimming, and clears nearly every message.
fn may_be_deep(message: &[u8]) -> bool {
    let openers = |byte| memchr::memchr_iter(byte, message).count();
    openers(b'{') + openers(b'[') > MAX_DEPTH
}

struct Scanner<'a> {
    text: &'a str,
    jiter: Jiter<'a>,
}

impl<'a> Scanner<'a> {
    fn message(&mut self) -> JiterResult<Frame<'a>> {
        let frame = match self.jiter.peek()? {
            Peek::Array => self.batch()?,
            first => self.single(first)?,
        };
        self.jiter.finish()?;
        Ok(frame)
    }

    fn batch(&mut self) -> JiterResult<Frame<'a>> {
        let mut members = Vec::new();
        let mut next = self.jiter.known_array()?;
        while let Some(first) = next {
            members.push(self.single(first)?);
            members.truncate(MAX_BATCH + 1);
            next = self.jiter.array_step()?;
        }
        Ok(match members.len() {
            1..=MAX_BATCH => Frame::Batch(members),
            _ => Frame::Fault(None, Fault::BatchSize),
        })
    }

    fn single(&mut self, first: Peek) -> JiterResult<Frame<'a>> {
        if first != Peek::Object {
            self.jiter.known_skip(first)?;
            return Ok(invalid(None, "A message must be a JSON object"));
        }
        let mut envelope = Envelope::default();
        let mut next = self.jiter.known_object()?;
        while let Some(key) = next {
            let member = match key {
                "jsonrpc" => &mut envelope.jsonrpc,
                "id" => &mut envelope.id,
                "method" => &mut envelope.method,
                "params" => &mut envelope.params,
                "result" => &mut envelope.result,
                "error" => &mut envelope.error,
                _ => &mut None,
            };
            let first = self.jiter.peek()?;
            let start = self.jiter.current_index();
            self.jiter.known_skip(first)?;
            *member = Some(&self.text[start..self.jiter.current_index()]);
            next = self.jiter.next_key()?;
        }
        Ok(envelope.into_frame())
    }
}

fn invalid<'a>(id: Option<Id<'a>>, reason: &'static str) -> Frame<'a> {
    Frame::Fault(id, Fault::Envelope(reason))
}

/// The value of well-formed JSON, if it is a string.
pub fn string(json: &str) -> Option<Cow<'_, str>> {
    let inner = json.strip_prefix('"')?.strip_suffix('"')?;
    if inner.bytes().any(|byte| byte == b'\\') {
        return Some(
            Jiter::new(json.as_bytes())
                .next_str()
                .ok()?
                .to_owned()
                .into(),
        );
    }
    Some(Cow::Borrowed(inner))
}

/// The value of well-formed JSON, if it can be an id.
pub fn id(json: &str) -> Option<Id<'_>> {
    let digits = json.strip_prefix('-').unwrap_or(json);
    if digits.len() <= MAX_ID_DIGITS && digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return Some(Id::Integer(Cow::Borrowed(json)));
    }
    string(json).map(Id::Text)
}

/// The JSON text of each member that the protocol defines.
#[derive(Default)]
struct Envelope<'a> {
    jsonrpc: Option<&'a str>,
    id: Option<&'a str>,
    method: Option<&'a str>,
    params: Option<&'a str>,
    result: Option<&'a str>,
    error: Option<&'a str>,
}

impl<'a> Envelope<'a> {
    fn into_frame(self) -> Frame<'a> {
        let is_response = self.method.is_none() && self.result.or(self.error).is_some();
        let id = self.id.and_then(id);
        if self.jsonrpc.and_then(string).as_deref() != Some("2.0") {
            return invalid(id.filter(|_| !is_response), r#""jsonrpc" must be "2.0""#);
        }
        let id_given = if is_response {
            not_null(self.id)
        } else {
            self.id
        };
        if id_given.is_some() && id.is_none() {
            return invalid(None, r#""id" must be a string or an integer"#);
        }
        if is_response {
            return match (self.result, not_null(self.error)) {
                (Some(result), None) => Frame::Result(id, result),
                (None | Some("null"), Some(error)) => Frame::Error(id, error),
                _ => invalid(None, r#"A response must have either "result" or "error""#),
            };
        }
        let params = not_null(self.params).unwrap_or("{}");
        match (id, self.method.and_then(string)) {
            (Some(id), Some(method)) => Frame::Request(id, method, params),
            (None, Some(method)) => Frame::Notification(method, params),
            (id, None) => invalid(id, r#""method" must be a string"#),
        }
    }
}

fn not_null(json: Option<&str>) -> Option<&str> {
    json.filter(|&json| json != "null")
}
