//! Exponential backoff with a cap and jitter, as a pure function of a seed.

pub struct Schedule {
    pub initial: f64,
    pub multiplier: f64,
    pub cap: f64,
    /// The largest share of a delay, from 0 to 1, that chance may take off it.
    pub jitter: f64,
}

impl Schedule {
    /// Seconds to wait before retry number `retry`, counted from 0. Jitter only shortens a delay,
    /// so the cap holds and callers that have reached it still spread out.
    pub fn delay(&self, retry: u64, seed: u64) -> f64 {
        // Kept finite, because zero times infinity is not a number.
        let growth = self.multiplier.powf(retry as f64).min(f64::MAX);
        (self.initial * growth).min(self.cap) * (1.0 - self.jitter * uniform(seed, retry))
    }
}

/// Output number `index` of the SplitMix64 generator, scaled to [0, 1).
fn uniform(seed: u64, index: u64) -> f64 {
    let mut bits = seed.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15));
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    ((bits ^ (bits >> 31)) >> 11) as f64 / (1u64 << 53) as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    fn doubling(initial: f64, jitter: f64) -> Schedule {
        Schedule {
            initial,
            multiplier: 2.0,
            cap: 5.0,
            jitter,
        }
    }

    #[test]
    fn grows_to_the_cap() {
        let delays = [0, 1, 2, 3, u64::MAX].map(|retry| doubling(1.0, 0.0).delay(retry, 7));
        assert_eq!(delays, [1.0, 2.0, 4.0, 5.0, 5.0]);
        assert_eq!(doubling(0.0, 0.0).delay(u64::MAX, 7), 0.0);
    }

    #[test]
    fn jitter_spreads_over_its_whole_range() {
        let delays: Vec<f64> = (0..1000)
            .map(|seed| doubling(1.0, 0.5).delay(0, seed))
            .collect();
        assert!(delays.iter().all(|delay| (0.5..=1.0).contains(delay)));
        assert!(
            delays.iter().any(|&delay| delay < 0.51) && delays.iter().any(|&delay| delay > 0.99)
        );
    }
}
