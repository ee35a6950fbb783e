//! JSON-RPC framing: bytes in, checked envelopes out, and the two output frames.

mod envelope;
mod output;
mod skim;
mod stream;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::fmt;

pub use envelope::parse;
pub use output::Output;
pub use stream::Framer;

const MAX_DEPTH: usize = 128;
const MAX_BATCH: usize = 1000;
const MAX_ID_DIGITS: usize = 256;

/// One message. Params, results and errors are well-formed JSON text, borrowed from the input.
#[derive(Debug, PartialEq)]
pub enum Frame<'a> {
    Request(Id<'a>, Cow<'a, str>, &'a str),
    Notification(Cow<'a, str>, &'a str),
    Result(Option<Id<'a>>, &'a str),
    Error(Option<Id<'a>>, &'a str),
    Batch(Vec<Frame<'a>>),
    Fault(Option<Id<'a>>, Fault),
}

#[derive(Debug, PartialEq)]
pub enum Id<'a> {
    /// Decimal digits, which may not fit a machine word.
    Integer(Cow<'a, str>),
    Text(Cow<'a, str>),
}

/// Why a message was refused. No variant holds any of the input.
#[derive(Debug, PartialEq)]
pub enum Fault {
    Encoding,
    Syntax(String),
    Framing(&'static str),
    TooLarge(usize),
    TooDeep,
    BatchSize,
    Envelope(&'static str),
}

impl Fault {
    pub fn code(&self) -> i32 {
        match self {
            Self::Encoding | Self::Syntax(_) | Self::Framing(_) => -32700,
            _ => -32600,
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Encoding => write!(f, "The message is not valid UTF-8"),
            Self::Syntax(reason) => write!(f, "The message is not valid JSON: {reason}"),
            Self::Framing(reason) | Self::Envelope(reason) => f.write_str(reason),
            Self::TooLarge(limit) => write!(
                f,
                "The message is larger than {limit} bytes; send less, or raise MCP_MAX_BODY_BYTES"
            ),
            Self::TooDeep => write!(f, "The message is nested deeper than {MAX_DEPTH} levels"),
            Self::BatchSize => write!(f, "A batch must hold from 1 to {MAX_BATCH} messages"),
        }
    }
}
