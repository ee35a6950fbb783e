//! A regular expression that is matched in time linear in the text.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

#[pyclass(frozen, module = "arbormcp._native")]
struct Regex(regex::Regex);

#[pymethods]
impl Regex {
    #[new]
    fn new(pattern: &str) -> PyResult<Self> {
        regex::Regex::new(pattern)
            .map(Self)
            .map_err(|error| PyValueError::new_err(error.to_string()))
    }

    fn is_match(&self, text: &str) -> bool {
        self.0.is_match(text)
    }
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Regex>()
}
