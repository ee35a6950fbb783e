use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};

use crate::redact::{self, MASK};

const MAX_DEPTH: usize = 64;
/// Shared references can make a small object expand exponentially, so a copy has a size limit too.
const MAX_ITEMS: usize = 250_000;

type Object<'py> = Bound<'py, PyAny>;

#[pyclass(frozen, module = "arbormcp._native")]
struct Redactor {
    core: redact::Redactor,
    simplify: Py<PyAny>,
}

#[pymethods]
impl Redactor {
    #[new]
    fn new(keys: Vec<String>, values: Vec<String>, simplify: Py<PyAny>) -> PyResult<Self> {
        let core = redact::Redactor::new(&keys, &values)
            .map_err(|error| PyValueError::new_err(error.to_string()))?;
        Ok(Self { core, simplify })
    }

    fn is_secret_key(&self, key: &Object<'_>) -> bool {
        match key.cast::<PyString>() {
            Ok(key) => self.core.is_secret_key(key.to_string_lossy().as_bytes()),
            Err(_) => key
                .cast::<PyBytes>()
                .is_ok_and(|key| self.core.is_secret_key(key.as_bytes())),
        }
    }

    fn redact<'py>(&self, value: &Object<'py>) -> PyResult<Object<'py>> {
        Walk {
            redactor: self,
            ancestors: Vec::new(),
            items: 0,
        }
        .copy(value)
    }
}

struct Walk<'a, 'py> {
    redactor: &'a Redactor,
    ancestors: Vec<Object<'py>>,
    items: usize,
}

impl<'py> Walk<'_, 'py> {
    fn copy(&mut self, value: &Object<'py>) -> PyResult<Object<'py>> {
        let (py, core) = (value.py(), &self.redactor.core);
        self.items += 1;
        if let Ok(string) = value.cast::<PyString>() {
            let text = string.to_string_lossy();
            return Ok(match core.redact(text.as_bytes()) {
                Some(clean) => label(py, &String::from_utf8_lossy(&clean)),
                None if value.is_exact_instance_of::<PyString>() && string.to_str().is_ok() => {
                    value.clone()
                }
                None => label(py, &text),
            });
        }
        if let Ok(bytes) = value.cast::<PyBytes>() {
            let clean = core.redact(bytes.as_bytes());
            return Ok(clean.map_or_else(
                || value.clone(),
                |clean| PyBytes::new(py, &clean).into_any(),
            ));
        }
        if value.is_none() || value.is_instance_of::<PyInt>() || value.is_instance_of::<PyFloat>() {
            return Ok(value.clone());
        }
        if self.ancestors.iter().any(|ancestor| ancestor.is(value)) {
            return Ok(label(py, "[CYCLE]"));
        }
        if self.ancestors.len() >= MAX_DEPTH || self.items > MAX_ITEMS {
            return Ok(label(py, "[TRUNCATED]"));
        }
        self.ancestors.push(value.clone());
        let copy = self.copy_container(value);
        self.ancestors.pop();
        copy
    }

    fn copy_container(&mut self, value: &Object<'py>) -> PyResult<Object<'py>> {
        let py = value.py();
        if let Ok(dict) = value.cast_exact::<PyDict>() {
            let clean = PyDict::new(py);
            // A snapshot, since `simplify` runs Python code and other threads may change the original.
            for (key, item) in dict.copy()? {
                let mut name = self.copy(&key)?;
                if name.hash().is_err() {
                    name = name.repr()?.into_any();
                }
                clean.set_item(name, self.copy_under(&key, &item)?)?;
            }
            Ok(clean.into_any())
        } else if let Ok(list) = value.cast_exact::<PyList>() {
            Ok(PyList::new(py, self.copy_items(list.iter().collect())?)?.into_any())
        } else if let Ok(tuple) = value.cast_exact::<PyTuple>() {
            Ok(PyTuple::new(py, self.copy_items(tuple.iter().collect())?)?.into_any())
        } else {
            self.copy(&self.redactor.simplify.bind(py).call1((value,))?)
        }
    }

    fn copy_items(&mut self, items: Vec<Object<'py>>) -> PyResult<Vec<Object<'py>>> {
        // Headers often travel as pairs, and a command as a list of its flags and their values.
        let is_key = |item: &&Object<'py>| items.len() == 2 || is_flag(item);
        let keys = std::iter::once(None).chain(items.iter().map(Some));
        keys.zip(&items)
            .map(|(key, item)| match key.filter(is_key) {
                Some(key) => self.copy_under(key, item),
                None => self.copy(item),
            })
            .collect()
    }

    fn copy_under(&mut self, key: &Object<'py>, item: &Object<'py>) -> PyResult<Object<'py>> {
        if self.redactor.is_secret_key(key) {
            Ok(label(key.py(), MASK))
        } else {
            self.copy(item)
        }
    }
}

fn is_flag(item: &Object<'_>) -> bool {
    item.cast::<PyString>().is_ok_and(|text| {
        text.to_str()
            .is_ok_and(|text| text.starts_with("--") && !text.contains('='))
    })
}

fn label<'py>(py: Python<'py>, text: &str) -> Object<'py> {
    PyString::new(py, text).into_any()
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Redactor>()
}
