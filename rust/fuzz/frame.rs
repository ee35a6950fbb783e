//! Any bytes give the same frames however they are chunked, and what is passed on is well-formed.
#![no_main]

#[path = "../frame/mod.rs"]
mod frame;

use frame::{Frame, Framer, Output};
use serde_json::Value;
use serde_json::value::RawValue;

fn frames(input: &[u8], max_bytes: usize, chunk_size: usize) -> Vec<String> {
    let mut seen = Vec::new();
    let mut emit = |frame: Frame<'_>| {
        check(&frame);
        seen.push(format!("{frame:?}"));
    };
    let mut framer = Framer::new(max_bytes);
    for chunk in input.chunks(chunk_size) {
        framer.feed(chunk, &mut emit);
    }
    framer.finish(&mut emit);
    seen
}

fn check(frame: &Frame<'_>) {
    match frame {
        Frame::Request(.., json)
        | Frame::Notification(_, json)
        | Frame::Result(_, json)
        | Frame::Error(_, json) => {
            serde_json::from_str::<&RawValue>(json).unwrap();
        }
        Frame::Batch(members) => members.iter().for_each(check),
        Frame::Fault(_, fault) => assert!(fault.code() < 0 && fault.to_string().len() < 200),
    }
}

fn written(output: Output<'_>) -> Vec<u8> {
    let mut out = vec![0; output.size()];
    output.write(&mut out);
    out
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [limit, size, input @ ..] = data else {
        return;
    };
    let max_bytes = usize::from(*limit).pow(2) / 8;
    let whole = frames(input, max_bytes, usize::MAX);
    assert_eq!(whole, frames(input, max_bytes, usize::from(*size) + 1));
    check(&frame::parse(input, max_bytes));

    let line = written(Output::lines(&[input]));
    assert!(written(Output::event(&[input])).ends_with(&[&line[..], b"\n"].concat()));
    if let Ok(value) = serde_json::from_slice::<Value>(input) {
        let text = std::str::from_utf8(&line[..line.len() - 1]).unwrap();
        assert!(!text.contains(['\r', '\n', '\u{85}', '\u{2028}', '\u{2029}']));
        assert_eq!(serde_json::from_str::<Value>(text).unwrap(), value);
    }
});
