//! The `arbormcp._native` extension. It holds no handler, socket or clock.

mod backoff;
mod frame;
mod redact;

mod bindings {
    pub mod backoff;
    pub mod frame;
    pub mod redact;
    pub mod regex;
}

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    bindings::backoff::register(module)?;
    bindings::frame::register(module)?;
    bindings::redact::register(module)?;
    bindings::regex::register(module)
}
