//! Frames as the tuples that `_native.pyi` describes.

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyInt, PyList, PyString, PyTuple};
use pyo3::{IntoPyObjectExt, intern};

use crate::frame::{self, Frame, Id, Output};

const REQUEST: u8 = 0;
const NOTIFICATION: u8 = 1;
const RESULT: u8 = 2;
const ERROR: u8 = 3;
const BATCH: u8 = 4;
const FAULT: u8 = 5;

#[pyclass(module = "arbormcp._native")]
struct Framer(frame::Framer);

#[pymethods]
impl Framer {
    #[new]
    fn new(max_bytes: usize) -> Self {
        Self(frame::Framer::new(max_bytes))
    }

    fn feed<'py>(&mut self, py: Python<'py>, chunk: &[u8]) -> PyResult<Vec<Bound<'py, PyTuple>>> {
        let mut frames = Vec::new();
        self.0
            .feed(chunk, &mut |frame| frames.push(to_tuple(py, frame)));
        frames.into_iter().collect()
    }

    fn finish<'py>(&mut self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyTuple>>> {
        let mut frames = Vec::new();
        self.0.finish(&mut |frame| frames.push(to_tuple(py, frame)));
        frames.into_iter().collect()
    }
}

#[pyfunction]
fn parse<'py>(py: Python<'py>, message: &[u8], max_bytes: usize) -> PyResult<Bound<'py, PyTuple>> {
    to_tuple(py, frame::parse(message, max_bytes))
}

#[pyfunction]
fn lines<'py>(
    py: Python<'py>,
    messages: Vec<Bound<'py, PyBytes>>,
) -> PyResult<Bound<'py, PyBytes>> {
    let messages: Vec<_> = messages.iter().map(|message| message.as_bytes()).collect();
    to_bytes(py, Output::lines(&messages))
}

#[pyfunction]
fn event<'py>(py: Python<'py>, message: &[u8]) -> PyResult<Bound<'py, PyBytes>> {
    to_bytes(py, Output::event(&[message]))
}

fn to_bytes<'py>(py: Python<'py>, output: Output<'_>) -> PyResult<Bound<'py, PyBytes>> {
    PyBytes::new_with(py, output.size(), |out| {
        output.write(out);
        Ok(())
    })
}

fn to_tuple<'py>(py: Python<'py>, frame: Frame<'_>) -> PyResult<Bound<'py, PyTuple>> {
    let bytes = |json: &str| PyBytes::new(py, json.as_bytes()).into_any();
    let text = |text: &str| match text {
        "tools/call" => intern!(py, "tools/call").clone(),
        "tools/list" => intern!(py, "tools/list").clone(),
        "resources/read" => intern!(py, "resources/read").clone(),
        "prompts/get" => intern!(py, "prompts/get").clone(),
        _ => PyString::new(py, text),
    };
    let (kind, id, text, body) = match frame {
        Frame::Request(id, method, params) => (REQUEST, Some(id), text(&method), bytes(params)),
        Frame::Notification(method, params) => (NOTIFICATION, None, text(&method), bytes(params)),
        Frame::Result(id, result) => (RESULT, id, text(""), bytes(result)),
        Frame::Error(id, error) => (ERROR, id, text(""), bytes(error)),
        Frame::Batch(members) => {
            let members: PyResult<Vec<_>> = members.into_iter().map(|m| to_tuple(py, m)).collect();
            (BATCH, None, text(""), PyList::new(py, members?)?.into_any())
        }
        Frame::Fault(id, fault) => (
            FAULT,
            id,
            text(&fault.to_string()),
            fault.code().into_bound_py_any(py)?,
        ),
    };
    (kind, id.map(|id| to_id(py, id)).transpose()?, text, body).into_pyobject(py)
}

fn to_id<'py>(py: Python<'py>, id: Id<'_>) -> PyResult<Bound<'py, PyAny>> {
    match id {
        Id::Text(text) => text.into_bound_py_any(py),
        Id::Integer(digits) => match digits.parse::<i64>() {
            Ok(small) => small.into_bound_py_any(py),
            Err(_) => py.get_type::<PyInt>().call1((digits,)),
        },
    }
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("REQUEST", REQUEST)?;
    module.add("NOTIFICATION", NOTIFICATION)?;
    module.add("RESULT", RESULT)?;
    module.add("ERROR", ERROR)?;
    module.add("BATCH", BATCH)?;
    module.add("FAULT", FAULT)?;
    module.add_class::<Framer>()?;
    module.add_function(wrap_pyfunction!(parse, module)?)?;
    module.add_function(wrap_pyfunction!(lines, module)?)?;
    module.add_function(wrap_pyfunction!(event, module)?)
}
