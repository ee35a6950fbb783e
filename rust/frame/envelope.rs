//! One whole message: its size, encoding, depth, syntax and envelope.

use std::borrow::Cow;
use std::fmt;

use serde_core::de::{Deserialize, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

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
    if !text.trim_ascii_start().starts_with('[') {
        return single(text);
    }
    let Members(members) = decode(text)?;
    if !(1..=MAX_BATCH).contains(&members.len()) {
        return Err(Fault::BatchSize);
    }
    let frames = members.into_iter().map(single).collect::<Result<_, _>>()?;
    Ok(Frame::Batch(frames))
}

/// Counting brackets is much cheaper than skimming, and clears nearly every message.
fn may_be_deep(message: &[u8]) -> bool {
    let openers = |byte| memchr::memchr_iter(byte, message).count();
    openers(b'{') + openers(b'[') > MAX_DEPTH
}

fn single(text: &str) -> Result<Frame<'_>, Fault> {
    if text.trim_ascii_start().starts_with('{') {
        return decode(text).map(Envelope::into_frame);
    }
    decode::<IgnoredAny>(text)?;
    Ok(invalid(None, "A message must be a JSON object"))
}

/// Callers have matched `T` to the first byte, so there is no type error, which would quote the input.
fn decode<'a, T: Deserialize<'a>>(text: &'a str) -> Result<T, Fault> {
    serde_json::from_str(text).map_err(|error| Fault::Syntax(error.to_string()))
}

fn invalid<'a>(id: Option<Id<'a>>, reason: &'static str) -> Frame<'a> {
    Frame::Fault(id, Fault::Envelope(reason))
}

/// The value of well-formed JSON, if it is a string with no lone surrogate.
pub fn string(json: &str) -> Option<Cow<'_, str>> {
    let inner = json.strip_prefix('"')?.strip_suffix('"')?;
    if inner.bytes().any(|byte| byte == b'\\') {
        return serde_json::from_str(json).ok().map(Cow::Owned);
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

// Written out because a derived implementation refuses duplicate keys.
impl<'a> Deserialize<'a> for Envelope<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'a> Visitor<'a> for Envelope<'a> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((key, value)) = map.next_entry::<&RawValue, &RawValue>()? {
            let member = match string(key.get()).as_deref() {
                Some("jsonrpc") => &mut self.jsonrpc,
                Some("id") => &mut self.id,
                Some("method") => &mut self.method,
                Some("params") => &mut self.params,
                Some("result") => &mut self.result,
                Some("error") => &mut self.error,
                _ => continue,
            };
            *member = Some(value.get());
        }
        Ok(self)
    }
}

/// The members of a batch, up to one past the limit.
struct Members<'a>(Vec<&'a str>);

impl<'a> Deserialize<'a> for Members<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self(Vec::new()))
    }
}

impl<'a> Visitor<'a> for Members<'a> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'a>>(mut self, mut seq: A) -> Result<Self, A::Error> {
        while let Some(member) = seq.next_element::<&RawValue>()? {
            if self.0.len() <= MAX_BATCH {
                self.0.push(member.get());
            }
        }
        Ok(self)
    }
}
