//! Secrets whose name stands beside them: `{"name": "DB_PASSWORD", "value": "…"}`, and the
//! input that pydantic quotes beside the `loc` of an error.

use memchr::{memchr, memmem};

use super::{Redactor, Span, after_brackets, closing_quote, is_blank, is_word, skip, value};

const NAME_ENDINGS: &[&str] = &["name", "key", "field", "header", "variable", "loc"];
const VALUE_ENDINGS: &[&str] = &["value", "values", "input"];
/// How far apart the halves of a pair can be, and how long a name or a line of pydantic's.
const REACH: usize = 512;

pub fn is_name_field(word: &[u8]) -> bool {
    ends_with_any(word, NAME_ENDINGS)
}

pub fn is_value_field(word: &[u8]) -> bool {
    ends_with_any(word, VALUE_ENDINGS)
}

enum Half {
    Name { is_secret: bool },
    Value { start: usize },
}

/// Follows a pass over a text, and remembers the half of a pair that it met last.
#[derive(Default)]
pub struct Pairs {
    depth: usize,
    /// The half, its position and the depth of braces around it.
    last: Option<(Half, usize, usize)>,
}

impl Pairs {
    pub fn note_punctuation(&mut self, byte: u8) {
        if byte == b'{' {
            self.depth += 1;
        } else if byte == b'}' {
            self.last.take_if(|(_, _, depth)| *depth >= self.depth);
            self.depth = self.depth.saturating_sub(1);
        }
    }

    /// The value to mask, if `word` completes a pair whose name is a secret's.
    pub fn note_word(&mut self, redactor: &Redactor, text: &[u8], word: &Span) -> Option<Span> {
        let field = &text[word.clone()];
        let start = after_separator(text, word.end)?;
        let is_value = is_value_field(field);
        if !is_value && !is_name_field(field) {
            return None;
        }
        let is_secret_name = || field == b"loc" || redactor.names_a_secret(name(text, start));
        let last = self.last.take().filter(|(_, at, _)| start <= at + REACH);
        let (half, secret) = match (last.map(|(half, ..)| half), is_value) {
            (Some(Half::Name { is_secret }), true) => {
                return is_secret.then(|| value(text, start, field));
            }
            (_, true) => (Half::Value { start }, None),
            (last, false) => match (last, is_secret_name()) {
                (Some(Half::Value { .. }), false) => return None,
                (Some(Half::Value { start }), true) => (
                    Half::Name { is_secret: true },
                    Some(value(text, start, b"")),
                ),
                (Some(secret @ Half::Name { is_secret: true }), _) => (secret, None),
                (_, is_secret) => (Half::Name { is_secret }, None),
            },
        };
        self.last = Some((half, start, self.depth));
        secret
    }
}

/// What follows `input_value=` in a pydantic error. A field's name cannot show that its input is no
/// secret: settings read `STRIPE_KEY` as `stripe_key`, and a `dsn` may hold anything.
pub fn pydantic_input(text: &[u8], word: &Span) -> Option<Span> {
    if !text[word.start..].starts_with(b"input_value=") {
        return None;
    }
    let start = word.end + 1;
    let near = &text[start..text.len().min(start + REACH)];
    let length = memmem::find(near, b", input_type=")
        .or_else(|| memchr(b'\n', near)) // The message was cut short.
        .unwrap_or(near.len());
    Some(start..start + length)
}

/// Where a field's value starts, if a `:` or `=` follows its name.
fn after_separator(text: &[u8], name_end: usize) -> Option<usize> {
    let closed = skip(text, name_end, |byte| b"\\\"'".contains(&byte));
    let gap = skip(text, closed, is_blank);
    matches!(text.get(gap), Some(b':' | b'=')).then(|| skip(text, gap + 1, is_blank))
}

fn name(text: &[u8], start: usize) -> &[u8] {
    let near = &text[start..text.len().min(start + REACH)];
    let end = match near {
        [b'"' | b'\'', ..] => closing_quote(near, 0),
        [b'(' | b'[', ..] => after_brackets(near, 0),
        _ => {
            let opened = skip(near, 0, |byte| b"\\\"'".contains(&byte));
            skip(near, opened, |byte| is_word(byte) || b"./".contains(&byte))
        }
    };
    &near[..end]
}

fn ends_with_any(word: &[u8], endings: &[&str]) -> bool {
    endings.iter().any(|ending| {
        let start = word.len().saturating_sub(ending.len());
        word[start..].eq_ignore_ascii_case(ending.as_bytes())
    })
}
