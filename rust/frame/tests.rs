use super::*;

const PING: &str = r#"{"jsonrpc":"2.0","id":1,"method":"ping"}"#;

/// Each frame's kind, or its code if it is a fault.
fn outcomes(input: &str, max_bytes: usize, chunk_size: usize) -> Vec<String> {
    let mut seen = Vec::new();
    let mut emit = |frame: Frame<'_>| {
        seen.push(match frame {
            Frame::Request(_, method, _) => method.into_owned(),
            Frame::Fault(_, fault) => fault.code().to_string(),
            other => format!("{other:?}"),
        });
    };
    let mut framer = Framer::new(max_bytes);
    for chunk in input.as_bytes().chunks(chunk_size) {
        framer.feed(chunk, &mut emit);
    }
    framer.finish(&mut emit);
    seen
}

#[test]
fn every_chunking_of_mixed_framings_gives_the_same_frames() {
    let (length, large) = (PING.len(), "x".repeat(99));
    let input =
        format!("\u{feff}{PING}\r\n\n{{\ncontent-length: {length}\r\n\r\n{PING}{large}\n{PING}");
    for size in 1..=input.len() {
        assert_eq!(
            outcomes(&input, length, size),
            ["ping", "-32700", "ping", "-32600", "ping"]
        );
    }
}

#[test]
fn a_request_borrows_its_parts() {
    let frame = parse(
        br#"{"params": [1, 2] ,"method":"m","id":-7,"jsonrpc":"2.0"}"#,
        99,
    );
    assert_eq!(
        frame,
        Frame::Request(Id::Integer("-7".into()), "m".into(), "[1, 2]")
    );
}

#[test]
fn an_oversized_request_keeps_its_own_id_but_a_response_does_not() {
    let request = parse(br#"{"method":"m","params":{"id":1,"s":"\"}"},"id":"a"}"#, 9);
    assert_eq!(
        request,
        Frame::Fault(Some(Id::Text("a".into())), Fault::TooLarge(9))
    );
    assert_eq!(
        parse(br#"{"id":1,"result":{}}"#, 9),
        Frame::Fault(None, Fault::TooLarge(9))
    );
}

fn written(output: Output<'_>) -> Vec<u8> {
    let mut out = vec![0; output.size()];
    output.write(&mut out);
    out
}

#[test]
fn output_holds_no_line_break() {
    let message = "[\r\n\"\u{85}\u{2028}\u{2029}\u{a0}\u{2026}\"]".as_bytes();
    let line = "[  \"\\u0085\\u2028\\u2029\u{a0}\u{2026}\"]\n";
    assert_eq!(
        written(Output::lines(&[message, b"1"])),
        format!("{line}1\n").as_bytes()
    );
    assert_eq!(
        written(Output::event(&[message])),
        format!("event: message\ndata: {line}\n").as_bytes()
    );
}
