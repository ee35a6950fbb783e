use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};

use crate::redact::{self, MASK, login, pairs};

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

    fn remember(&self, value: &str) {
        self.core.remember(value.as_bytes());
    }

    fn forget(&self, value: &str) {
        self.core.forget(value.as_bytes());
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
            let dict = dict.copy()?;
            let is_secret_pair = dict.iter().any(|(key, item)| {
                text_of(&key).is_some_and(|field| {
                    field == b"loc" || pairs::is_name_field(field) && self.names_a_secret(&item)
                })
            });
            for (key, item) in dict {
                let mut name = self.copy(&key)?;
                if name.hash().is_err() {
                    name = name.repr()?.into_any();
                }
                if is_secret_pair && text_of(&key).is_some_and(pairs::is_value_field) {
                    clean.set_item(name, MASK)?;
                } else {
                    clean.set_item(name, self.copy_under(&key, &item)?)?;
                }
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
        let mut copies = Vec::with_capacity(items.len());
        let mut previous: Option<&Object<'py>> = None;
        let mut after_curl = false;
        for item in &items {
            let option = previous.and_then(text_of).unwrap_or_default();
            after_curl |= option.ends_with(b"curl") || option.ends_with(b"curl.exe");
            let masked = text_of(item).and_then(|text| masked_login(option, text, after_curl));
            let masked = masked.map(|text| label(item.py(), &text));
            let shown = masked.as_ref().unwrap_or(item);
            copies.push(match previous {
                Some(key) if items.len() == 2 || is_flag(key) => self.copy_under(key, shown)?,
                _ => self.copy(shown)?,
            });
            previous = Some(item);
        }
        Ok(copies)
    }

    /// Whether this is a secret's name, or a path to one.
    fn names_a_secret(&self, name: &Object<'py>) -> bool {
        let is_secret = |step: &Object<'py>| {
            text_of(step).is_some_and(|text| self.redactor.core.names_a_secret(text))
        };
        if let Ok(path) = name.cast::<PyTuple>() {
            path.iter().any(|step| is_secret(&step))
        } else if let Ok(path) = name.cast::<PyList>() {
            path.iter().any(|step| is_secret(&step))
        } else {
            is_secret(name)
        }
    }

    fn copy_under(&mut self, key: &Object<'py>, item: &Object<'py>) -> PyResult<Object<'py>> {
        if self.redactor.is_secret_key(key) {
            Ok(label(key.py(), MASK))
        } else {
            self.copy(item)
        }
    }
}

fn text_of<'a>(item: &'a Object<'_>) -> Option<&'a [u8]> {
    Some(item.cast::<PyString>().ok()?.to_str().ok()?.as_bytes())
}

/// A command's argument without its password, if it is a login: `-u` before it or joined to it.
fn masked_login(previous: &[u8], argument: &[u8], after_curl: bool) -> Option<String> {
    let start = if login::option_length(previous, after_curl) == Some(previous.len()) {
        0
    } else {
        login::option_length(argument, after_curl)?
    };
    let secret = login::secret_part(&argument[start..], after_curl)?;
    let (before, after) = (
        &argument[..start + secret.start],
        &argument[start + secret.end..],
    );
    String::from_utf8([before, MASK.as_bytes(), after].concat()).ok()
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
