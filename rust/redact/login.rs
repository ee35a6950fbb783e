//! The password in a command's `-u user:password`, as curl takes it.

use memchr::memchr;

use super::{Span, closing_escaped_quote, closing_quote, is_word, skip, trim_end};

/// curl's options that take no value, and so can stand before the `u` in `-sSu`.
const SWITCHES: &[u8] = b"0123456BGIJLMNORSVZafgijklnpqsv";
const LONG_OPTIONS: &[&str] = &["--user", "--proxy-user", "--cert", "--proxy-cert"];
/// Between an option and its value in a list's repr, or across a continued line.
const MAX_GAP: usize = 64;

/// How many bytes at the start of `word` are an option that takes a login.
pub fn option_length(word: &[u8], after_curl: bool) -> Option<usize> {
    if LONG_OPTIONS.iter().any(|option| word == option.as_bytes()) {
        return Some(word.len());
    }
    if word.first() != Some(&b'-') {
        return None;
    }
    let letter = skip(word, 1, |byte| after_curl && SWITCHES.contains(&byte));
    let takes_login = match word.get(letter) {
        Some(b'u' | b'U') => after_curl || word.len() == 2,
        Some(b'E') => after_curl,
        _ => false,
    };
    takes_login.then_some(letter + 1)
}

/// The password after the option that `word` begins with.
pub fn after_option(text: &[u8], word: &Span, after_curl: bool) -> Option<Span> {
    let option_end = word.start + option_length(&text[word.clone()], after_curl)?;
    let near = &text[..text.len().min(option_end + MAX_GAP)];
    let mut start = option_end;
    loop {
        start = skip(near, start, |byte| b" \t\r\n=,\"'".contains(&byte));
        match near[start..] {
            [b'\\', b'n' | b'r' | b't', ..] => start += 2,
            [b'\\', ..] => start += 1,
            _ => break,
        }
    }
    let colon = skip(text, start, is_user);
    if text.get(colon) != Some(&b':') || text[colon..].starts_with(b"://") {
        return None;
    }
    let end = match text[..start] {
        [.., b'\\', b'"' | b'\''] => closing_escaped_quote(text, start - 2),
        [.., b'"' | b'\''] => closing_quote(text, start - 1),
        _ => shell_word_end(text, colon),
    };
    let found = secret_part(&text[start..end], after_curl);
    // An empty span moves the pass beyond what was read, which keeps its time linear.
    Some(found.map_or(end..end, |span| start + span.start..start + span.end))
}

/// The password in `user:password`, or the user when the password is empty, as keys are sent.
pub fn secret_part(login: &[u8], after_curl: bool) -> Option<Span> {
    let colon = memchr(b':', login)?;
    let (user, password) = (&login[..colon], &login[colon + 1..]);
    // Other commands take an owner, a URL or a Windows path after the same options.
    let is_owner = user == password || login.iter().all(|byte| b"0123456789:".contains(byte));
    let is_location = matches!(password, [b'/' | b'\\', ..]);
    if !after_curl && (is_owner || is_location || password.is_empty()) {
        return None;
    }
    if password.is_empty() {
        return Some(0..colon);
    }
    Some(colon + 1..login.len())
}

fn is_user(byte: u8) -> bool {
    is_word(byte) || !byte.is_ascii() || b".@+/\\%${}".contains(&byte)
}

fn shell_word_end(text: &[u8], from: usize) -> usize {
    let mut at = from;
    while at < text.len() && text[at] > b' ' {
        // A quote that follows the colon opens the password. Any other may close the command.
        at = match text[at..] {
            [b':', b'"' | b'\'', ..] => closing_quote(text, at + 1) + 1,
            [b':', b'\\', b'"' | b'\'', ..] => closing_escaped_quote(text, at + 1) + 2,
            [b'\\', ..] => at + 2,
            _ => at + 1,
        };
    }
    let word = &text[from..at.min(text.len())];
    if matches!(word, [b':', b'"' | b'\'' | b'\\', ..]) {
        return from + word.len();
    }
    from + trim_end(word, |byte| b"\"',".contains(&byte)).len()
}
