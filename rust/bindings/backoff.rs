use pyo3::prelude::*;

use crate::backoff::Schedule;

#[pyfunction]
fn backoff_delay(
    initial: f64,
    multiplier: f64,
    cap: f64,
    jitter: f64,
    retry: u64,
    seed: u64,
) -> f64 {
    Schedule {
        initial,
        multiplier,
        cap,
        jitter,
    }
    .delay(retry, seed)
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(backoff_delay, module)?)
}
