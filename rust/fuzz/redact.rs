//! Any text stays UTF-8, and a registered value survives nowhere in it.
#![no_main]

#[allow(dead_code)]
#[path = "../redact/mod.rs"]
mod redact;

use std::sync::LazyLock;

use redact::Redactor;

const SECRET: &str = "hunter2-é";

static REDACTOR: LazyLock<Redactor> =
    LazyLock::new(|| Redactor::new(&["pin".into()], &[SECRET.into()]).unwrap());

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    REDACTOR.is_secret_key(data);
    REDACTOR.redact(data);
    let text = String::from_utf8_lossy(data).replace('\0', SECRET);
    let shown = match REDACTOR.redact(text.as_bytes()) {
        Some(redacted) => String::from_utf8(redacted).unwrap(),
        None => text,
    };
    assert!(!shown.contains(SECRET));
});
