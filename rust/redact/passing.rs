//! Secret values that come and go too often to be compiled into one automaton.
//!
//! They are indexed by their last bytes, so a search costs the same for ten thousand as for one.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasherDefault, Hasher};

use super::Span;

/// How many of a value's last bytes index it. Tokens often begin alike, and seldom end alike.
const ENDING: usize = 6;
/// For each byte of a text. Only one that was made to resemble the values needs more.
const MAX_BYTES_COMPARED: usize = 256;

#[derive(Default)]
pub struct PassingValues {
    /// How many times each was added.
    values: HashMap<Box<[u8]>, usize>,
    /// For each ending, how many values of each length have it.
    lengths: HashMap<u64, BTreeMap<usize, usize>, BuildHasherDefault<EndingHasher>>,
}

impl PassingValues {
    /// A value under six bytes is ignored.
    pub fn add(&mut self, value: &[u8]) {
        let Some(ending) = value.last_chunk() else {
            return;
        };
        *self.values.entry(value.into()).or_default() += 1;
        let lengths = self.lengths.entry(number(ending)).or_default();
        *lengths.entry(value.len()).or_default() += 1;
    }

    pub fn remove(&mut self, value: &[u8]) -> Option<()> {
        let ending = number(value.last_chunk()?);
        if count_down(self.values.get_mut(value)?) {
            self.values.remove(value);
        }
        let lengths = self.lengths.get_mut(&ending)?;
        if count_down(lengths.get_mut(&value.len())?) {
            lengths.remove(&value.len());
        }
        if lengths.is_empty() {
            self.lengths.remove(&ending);
        }
        Some(())
    }

    /// Adds the place of each value in `text`, or all of a text that would take too long to search.
    pub fn find_in(&self, text: &[u8], spans: &mut Vec<Span>) {
        if self.values.is_empty() {
            return;
        }
        let mut compared = 0;
        for (ending, end) in text.windows(ENDING).zip(ENDING..) {
            let ending = ending.last_chunk().map(number);
            let Some(lengths) = ending.and_then(|ending| self.lengths.get(&ending)) else {
                continue;
            };
            for (length, _) in lengths.range(..=end) {
                compared += length;
                if compared / MAX_BYTES_COMPARED > text.len() {
                    return spans.push(0..text.len());
                }
                if self.values.contains_key(&text[end - length..end]) {
                    spans.push(end - length..end);
                }
            }
        }
    }
}

/// Whether it has reached zero.
fn count_down(count: &mut usize) -> bool {
    *count -= 1;
    *count == 0
}

fn number(ending: &[u8; ENDING]) -> u64 {
    let mut bytes = [0; 8];
    bytes[..ENDING].copy_from_slice(ending);
    u64::from_le_bytes(bytes)
}

/// One multiplication, since it runs for each byte of each text.
#[derive(Default)]
struct EndingHasher(u64);

impl Hasher for EndingHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u64(byte.into()));
    }

    fn write_u64(&mut self, number: u64) {
        self.0 = (self.0 ^ number).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }

    fn finish(&self) -> u64 {
        self.0 ^ (self.0 >> 32)
    }
}
