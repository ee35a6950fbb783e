//! Finds secrets in text: by the key before them, by their shape, and by their value.
//!
//! One pass visits each word. A rule that matches moves the pass beyond all that it read, and a rule
//! that fails has read no further than its next chance to match, so time is linear in the text.

pub mod login;
pub mod pairs;
mod passing;

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use aho_corasick::{AhoCorasick, AhoCorasickKind, BuildError};
use memchr::{memchr, memmem, memrchr};

use passing::PassingValues;

pub const MASK: &str = "[REDACTED]";

// Keys are compared in lower case, without punctuation or trailing digits.
#[rustfmt::skip]
const KEY_ENDINGS: &[&str] = &[
    "secret", "secrets", "token", "credential", "credentials", "authorization", "cookie", "cookies",
    "signature", "sessionid", "jwt", "pwd", "accesskey", "accountkey", "appkey", "authkey",
    "encryptionkey", "licensekey", "masterkey", "sessionkey", "signingkey", "statekey",
    "subscriptionkey", "accesstokens", "apitokens", "authtokens", "refreshtokens", "authheader",
    "clientassertion", "secretstring", "secretvalue", "tokenvalue", "oauth2bearer",
    "codeverifier",
];
/// As written. Only in the name of an environment variable do these mostly mean a secret.
const VARIABLE_ENDINGS: &[&str] = &["_KEY", "_PASS", "_AUTH"];
const KEY_PARTS: &[&str] = &[
    "password",
    "passwd",
    "passphrase",
    "apikey",
    "privatekey",
    "secretkey",
];
const WHOLE_KEYS: &[&str] = &["auth", "xauth", "basicauth", "pass", "dbpass", "bearer"];
const HARMLESS_ENDINGS: &[&str] = &[
    "progresstoken",
    "pagetoken",
    "nexttoken",
    "continuationtoken",
];
/// Ordinary words anywhere but in a URL's query.
const QUERY_KEYS: &[&str] = &["key", "sig", "code"];

#[rustfmt::skip]
const TOKEN_PREFIXES: &[&str] = &[
    "sk-", "sk_live_", "sk_test_", "rk_live_", "rk_test_", "whsec_", "ghp_", "gho_", "ghu_", "ghs_",
    "ghr_", "github_pat_", "glpat-", "xoxa-", "xoxb-", "xoxp-", "xoxs-", "xapp-", "AKIA", "AIza",
    "pypi-", "shpat_", "GOCSPX-",
];
const MIN_TOKEN_TAIL: usize = 16;
/// These also begin ordinary names, whose last part is shorter than a token's.
const COMMON_PREFIXES: &[&str] = &["ASIA", "hf_", "npm_", "gsk_", "xai-"];

/// What follows "Bearer" in a sentence or a challenge.
#[rustfmt::skip]
const BEARER_PROSE: &[&str] = &[
    "tokens", "authentication", "authorization", "credential", "credentials", "header", "scheme",
    "resource_metadata", "access",
];

/// People choose these, so unlike a token they may be several words.
const PHRASE_ENDINGS: &[&str] = &["password", "passwd", "passphrase", "pass", "pwd", "secret"];
/// What follows a name in a sentence about it, as in `auth=...`, and is no value.
const PLACEHOLDERS: &[&str] = &[".", "...", "...).", ").", "`", "`."];

pub type Span = Range<usize>;

pub struct Redactor {
    extra_keys: Vec<Vec<u8>>,
    values: Option<AhoCorasick>,
    passing: Mutex<PassingValues>,
}

impl Redactor {
    /// A redactor that also hides whatever follows a key ending in one of `keys`, and each of `values`.
    pub fn new(keys: &[String], values: &[String]) -> Result<Self, BuildError> {
        let keys = keys.iter().map(|key| fold(key.as_bytes()));
        let values: Vec<_> = values.iter().filter(|value| !value.is_empty()).collect();
        let mut builder = AhoCorasick::builder();
        builder.kind(Some(AhoCorasickKind::ContiguousNFA)); // far quicker to build than a DFA
        Ok(Self {
            extra_keys: keys.filter(|key| !key.is_empty()).collect(),
            values: (!values.is_empty())
                .then(|| builder.build(values))
                .transpose()?,
            passing: Mutex::default(),
        })
    }

    /// Hides `value` too, until `forget` is called for it as many times as this was.
    pub fn remember(&self, value: &[u8]) {
        self.passing().add(value);
    }

    pub fn forget(&self, value: &[u8]) {
        self.passing().remove(value);
    }

    fn passing(&self) -> MutexGuard<'_, PassingValues> {
        self.passing.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether a name, or any step of a path such as `db.password.0`, is a secret's.
    pub fn names_a_secret(&self, name: &[u8]) -> bool {
        let mut steps = name.split(|byte| b"./,'\"".contains(byte));
        self.is_secret_key(name) || steps.any(|step| self.is_secret_key(step))
    }

    pub fn is_secret_key(&self, key: &[u8]) -> bool {
        if VARIABLE_ENDINGS
            .iter()
            .any(|ending| key.ends_with(ending.as_bytes()))
        {
            return true;
        }
        let key = fold(key);
        let stem = trim_end(&key, |byte| byte.is_ascii_digit());
        let ends = |ending: &&str| stem.ends_with(ending.as_bytes());
        let holds = |part: &&str| {
            let part = part.as_bytes();
            stem.windows(part.len())
                .any(|window| window[0] == part[0] && window == part)
        };
        self.extra_keys.iter().any(|extra| key.ends_with(extra))
            || (KEY_ENDINGS.iter().any(ends) && !HARMLESS_ENDINGS.iter().any(ends))
            || KEY_PARTS.iter().any(holds)
            || is_one_of(stem, WHOLE_KEYS)
    }

    /// The text with its secrets masked, or `None` if it has none. Valid UTF-8 stays valid.
    pub fn redact(&self, text: &[u8]) -> Option<Vec<u8>> {
        let mut spans = self.shapes(text);
        if let Some(values) = &self.values {
            spans.extend(
                values
                    .find_overlapping_iter(text)
                    .map(|found| found.range()),
            );
        }
        self.passing().find_in(text, &mut spans);
        spans.sort_by_key(|span| span.start);
        if spans.is_empty() {
            return None;
        }
        let mut clean = Vec::with_capacity(text.len());
        let mut done = 0;
        for span in spans {
            if span.start > done || clean.is_empty() {
                clean.extend_from_slice(&text[done..span.start]);
                clean.extend_from_slice(MASK.as_bytes());
            }
            done = done.max(span.end);
        }
        clean.extend_from_slice(&text[done..]);
        Some(clean)
    }

    fn shapes(&self, text: &[u8]) -> Vec<Span> {
        let mut spans = Vec::new();
        let mut pairs = pairs::Pairs::default();
        let mut after_curl = false;
        let mut at = 0;
        while at < text.len() {
            if !is_word(text[at]) {
                pairs.note_punctuation(text[at]);
                // An escape separates words as the character that it stands for would.
                at += match text[at..] {
                    [b'\\', b'n' | b'r' | b't', ..] => 2,
                    [b'%', b'0'..=b'7', low, ..] if low.is_ascii_hexdigit() => 3,
                    _ => 1,
                };
                continue;
            }
            let word = at..skip(text, at, is_word);
            after_curl |= text[word.clone()].eq_ignore_ascii_case(b"curl");
            let secret = token(text, &word)
                .or_else(|| private_key(text, &word))
                .or_else(|| url_password(text, &word))
                .or_else(|| self.keyed_value(text, &word))
                .or_else(|| credentials(text, &word))
                .or_else(|| login::after_option(text, &word, after_curl))
                .or_else(|| pairs::pydantic_input(text, &word))
                .or_else(|| pairs.note_word(self, text, &word));
            at = secret.as_ref().map_or(0, |span| span.end).max(word.end);
            spans.extend(secret.filter(|span| !span.is_empty()));
        }
        spans
    }

    /// `key=value`, `"key": "value"`, `("key", "value")`, `--key value` and `<key>value</key>`.
    fn keyed_value(&self, text: &[u8], word: &Span) -> Option<Span> {
        let (before, key) = (&text[..word.start], &text[word.clone()]);
        if before.ends_with(b"<") && text[word.end..].starts_with(b">") {
            let end = skip(text, word.end, |byte| byte != b'<');
            let is_element = text[end..].starts_with(b"</");
            return (is_element && self.is_secret_key(key)).then_some(word.end + 1..end);
        }
        let is_flag = key.starts_with(b"--");
        let opens_tuple = matches!(
            before,
            [.., b'(', b'\'' | b'"'] | [.., b'(', b'b', b'\'' | b'"']
        );
        let closed = skip(text, word.end, |byte| b"\\\"']".contains(&byte));
        let gap = skip(text, closed, is_blank);
        let after = match text[gap..] {
            [b'=', b'=', ..] | [b':', b':', ..] | [b':', b'/', b'/', ..] => return None,
            [b'=', b'>', ..] => gap + 2,
            [b'=' | b':', ..] => gap + 1,
            [b'%', b'3', b'D' | b'd', ..] => gap + 3,
            [b',', ..] if closed > word.end && (is_flag || opens_tuple) => gap + 1,
            [next, ..] if is_flag && gap > closed && next != b'-' => gap,
            _ => return None,
        };
        let in_query = matches!(before, [.., b'?' | b'&']) && is_one_of(key, QUERY_KEYS);
        let key = match before {
            // `API key` and `api.key` are one name.
            [rest @ .., b' ' | b'.'] if key.eq_ignore_ascii_case(b"key") => {
                &text[trim_end(rest, is_word).len()..word.end]
            }
            _ => key,
        };
        let start = skip(text, after, is_blank);
        if !(in_query || self.is_secret_key(key)) {
            return None;
        }
        let span = value(text, start, key);
        if is_one_of(&text[span.clone()], PLACEHOLDERS) {
            return None;
        }
        // In a command or a URL, a space would have been quoted.
        let is_one_word = is_flag || matches!(before, [.., b'?' | b'&']);
        let is_bare = span.start == start && !matches!(text[start..], [b'[' | b'{' | b'(', ..]);
        if is_bare && !is_one_word && self.may_be_phrase(key) {
            return Some(start..phrase_end(text, span.end));
        }
        Some(span)
    }

    fn may_be_phrase(&self, key: &[u8]) -> bool {
        let key = fold(key);
        let stem = trim_end(&key, |byte| byte.is_ascii_digit());
        let ends = |ending: &&str| stem.ends_with(ending.as_bytes());
        PHRASE_ENDINGS.iter().any(ends) || self.extra_keys.iter().any(|extra| key.ends_with(extra))
    }
}

/// Where an unquoted passphrase ends: with its line, or before the next `name=` or `name:`.
fn phrase_end(text: &[u8], first_word_end: usize) -> usize {
    let mut end = first_word_end;
    loop {
        let gap = skip(text, end, is_closer);
        let next = skip(text, gap, is_blank);
        let name = skip(text, next, |byte| is_word(byte) || b".'".contains(&byte));
        if next == gap || matches!(text.get(name), Some(b'=' | b':')) {
            return end;
        }
        match word_end(text, next) {
            found if found > next => end = found,
            _ => return end,
        }
    }
}

/// The extent of the value that starts at `start`. When in doubt it takes too much.
fn value(text: &[u8], start: usize, key: &[u8]) -> Span {
    let open = start + usize::from(matches!(text[start..], [b'b', b'"' | b'\'' | b'\\', ..]));
    match text[open..] {
        [b'"' | b'\'', ..] => return open + 1..closing_quote(text, open),
        [b'\\', b'"' | b'\'', ..] => return open + 2..closing_escaped_quote(text, open),
        _ => {}
    }
    let scheme = skip(text, start, is_word);
    let from = if matches!(text.get(start), Some(b'[' | b'{' | b'(')) {
        after_brackets(text, start)
    } else if is_one_of(&text[start..scheme], &["bearer", "basic", "token"]) {
        skip(text, scheme, is_blank)
    } else if fold(key).ends_with(b"authorization") || fold(key).ends_with(b"cookie") {
        return start..skip(text, start, |byte| byte != b'\n' && byte != b'\r');
    } else {
        start
    };
    start..word_end(text, from)
}

/// The end of an unquoted value, before any punctuation that closes what it stands in.
fn word_end(text: &[u8], from: usize) -> usize {
    let ends_value = |at: &usize| match text[*at] {
        b'&' => text.get(skip(text, at + 1, is_word)) == Some(&b'='),
        byte => byte <= b' ' || byte == b'"',
    };
    let end = (from..text.len()).find(ends_value).unwrap_or(text.len());
    from + trim_end(&text[from..end], is_closer).len()
}

fn is_closer(byte: u8) -> bool {
    b",;')]}\\".contains(&byte)
}

fn closing_quote(text: &[u8], open: usize) -> usize {
    let mut at = open + 1;
    while at < text.len() && text[at] != text[open] {
        at += if text[at] == b'\\' { 2 } else { 1 };
    }
    at.min(text.len())
}

/// As `closing_quote`, for a string inside a string, whose own escapes are escaped again.
fn closing_escaped_quote(text: &[u8], open: usize) -> usize {
    let mut at = open + 2;
    while at < text.len() && !text[at..].starts_with(&text[open..open + 2]) {
        at += match text[at..] {
            [b'\\', b'\\', b'\\', ..] => 4,
            [b'\\', ..] => 2,
            _ => 1,
        };
    }
    at.min(text.len())
}

fn after_brackets(text: &[u8], open: usize) -> usize {
    let (mut at, mut depth) = (open, 0usize);
    while at < text.len() {
        match text[at] {
            b'[' | b'{' | b'(' => depth += 1,
            b']' | b'}' | b')' if depth == 1 => return at + 1,
            b']' | b'}' | b')' => depth -= 1,
            b'"' | b'\'' => at = closing_quote(text, at),
            b'\\' => at += 1,
            _ => {}
        }
        at += 1;
    }
    text.len()
}

/// A JWT, or a token with a well-known prefix.
fn token(text: &[u8], word: &Span) -> Option<Span> {
    let head = &text[word.clone()];
    if head.starts_with(b"eyJ") {
        let run = &text[word.start..skip(text, word.end, |byte| is_word(byte) || byte == b'.')];
        let is_jwt = run.iter().filter(|&&byte| byte == b'.').count() >= 2;
        return is_jwt.then(|| word.start..word.start + trim_end(run, |byte| byte == b'.').len());
    }
    let fits = |prefix: &&str| {
        head.len() >= prefix.len() + MIN_TOKEN_TAIL && head.starts_with(prefix.as_bytes())
    };
    let ends_unbroken = || {
        head[head.len() - MIN_TOKEN_TAIL..]
            .iter()
            .all(u8::is_ascii_alphanumeric)
    };
    let is_token = head.len() > MIN_TOKEN_TAIL
        && (TOKEN_PREFIXES.iter().any(fits) || COMMON_PREFIXES.iter().any(fits) && ends_unbroken());
    is_token.then(|| word.clone())
}

/// A PEM private key, to the end of the text if it was cut short.
fn private_key(text: &[u8], word: &Span) -> Option<Span> {
    if !text[word.clone()].ends_with(b"-----BEGIN") {
        return None;
    }
    let is_label = |byte: u8| byte.is_ascii_uppercase() || byte == b' ';
    let body = skip(text, word.end, is_label);
    memmem::find(&text[word.end..body], b"PRIVATE KEY")?;
    let end = memmem::find(&text[body..], b"-----END").map_or(text.len(), |footer| {
        let label_end = skip(text, body + footer + "-----END".len(), is_label);
        skip(text, label_end, |byte| byte == b'-')
    });
    Some(word.end - "-----BEGIN".len()..end)
}

/// The password in `scheme://user:password@host`, or the user when it stands alone, as tokens do.
fn url_password(text: &[u8], word: &Span) -> Option<Span> {
    let rest = text[word.end..].strip_prefix(b"://")?;
    let ends_url =
        |at: &usize| rest[*at] <= b' ' || rest[*at] == b'"' || rest[*at..].starts_with(b"://");
    let url = &rest[..(0..rest.len()).find(ends_url).unwrap_or(rest.len())];
    let authority = &url[..skip(url, 0, |byte| !b"/?#".contains(&byte))];
    let colon = memchr(b':', authority);
    let end = memrchr(b'@', authority).or_else(|| {
        // What follows the colon is no port, so it is a password with an unescaped delimiter.
        let is_port = authority[colon? + 1..].iter().all(u8::is_ascii_digit) || url[0] == b'[';
        if is_port { None } else { memrchr(b'@', url) }
    })?;
    let start = colon
        .filter(|&colon| colon < end)
        .map_or(0, |colon| colon + 1);
    let offset = word.end + "://".len();
    Some(offset + start..offset + end)
}

/// What follows `Bearer` or `Basic`, unless it reads as prose.
fn credentials(text: &[u8], word: &Span) -> Option<Span> {
    let is_bearer = text[word.clone()].eq_ignore_ascii_case(b"bearer");
    if !is_bearer && !text[word.clone()].eq_ignore_ascii_case(b"basic") {
        return None;
    }
    let start = skip(text, word.end, is_blank);
    if start == word.end {
        return None;
    }
    let end = skip(text, start, |byte| {
        is_word(byte) || b".~+/|".contains(&byte)
    });
    let run = trim_end(&text[start..end], |byte| byte == b'.');
    let looks_encoded = |byte: &u8| byte.is_ascii_uppercase() || byte.is_ascii_digit();
    let is_secret = run.len() >= 6
        && if is_bearer {
            !is_one_of(run, BEARER_PROSE)
        } else {
            run[1..].iter().any(looks_encoded)
        };
    is_secret.then(|| start..skip(text, start + run.len(), |byte| byte == b'='))
}

fn fold(key: &[u8]) -> Vec<u8> {
    let kept = key
        .iter()
        .filter(|byte| byte.is_ascii_alphanumeric() || !byte.is_ascii());
    let mut folded = Vec::with_capacity(key.len());
    folded.extend(kept.map(u8::to_ascii_lowercase));
    folded
}

fn is_one_of(word: &[u8], choices: &[&str]) -> bool {
    choices
        .iter()
        .any(|choice| word.eq_ignore_ascii_case(choice.as_bytes()))
}

fn is_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'-'
}

fn is_blank(byte: u8) -> bool {
    byte == b' ' || byte == b'\t'
}

/// The first position from `from` whose byte is not `wanted`.
fn skip(text: &[u8], from: usize, wanted: impl Fn(u8) -> bool) -> usize {
    from + text[from..]
        .iter()
        .take_while(|&&byte| wanted(byte))
        .count()
}

fn trim_end(text: &[u8], unwanted: impl Fn(u8) -> bool) -> &[u8] {
    &text[..text.len()
        - text
            .iter()
            .rev()
            .take_while(|&&byte| unwanted(byte))
            .count()]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn redact(text: &str) -> String {
        let redactor = Redactor::new(&["PIN".into()], &["abcdef".into(), "defghi".into()]).unwrap();
        let clean = redactor.redact(text.as_bytes()).unwrap_or(text.into());
        String::from_utf8(clean).unwrap().replace(MASK, "#")
    }

    #[test]
    fn masks_by_key_shape_and_value() {
        assert_eq!(redact("user=é card_pin=1 é n=2"), "user=é card_pin=# n=2");
        assert_eq!(
            redact(r#"{"apiKey": "a\"b", "n": 1}"#),
            r#"{"apiKey": "#.to_owned() + "\"#\", \"n\": 1}"
        );
        assert_eq!(redact("postgres://app:p@ss@db/x"), "postgres://app:#@db/x");
        assert_eq!(redact("sent Bearer s3cr3t."), "sent Bearer #.");
        assert_eq!(redact("<abcdefghi>"), "<#>");
    }

    #[test]
    fn leaves_ordinary_text() {
        let text = "max_tokens=5 author: me progressToken=1 a Bearer token http://host:80/a@b";
        assert_eq!(redact(text), text);
    }

    #[test]
    fn survives_truncation_anywhere() {
        let text =
            r#"token=\"é\\\"\" pwd=['\é'] a://b:c/@ -----BEGIN PRIVATE KEY-----END --pwd b'é"#;
        let more = r#"curl -u a:'é' -ua:é\é -u \"a:é\" {"name": "pin", "value": "é"}"#;
        for text in [text, more] {
            for (end, _) in text.char_indices() {
                assert!(!redact(&text[..end]).contains('é'), "{}", &text[..end]);
            }
        }
    }
}
