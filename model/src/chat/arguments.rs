//! The arguments of filters and methods, as Python reads and refuses them.

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind, Value};

pub(super) fn invalid(detail: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, detail.to_string())
}

/// Matches arguments with the names of a Python function's parameters. One that is left out is `none`.
pub(super) fn bind<const N: usize>(arguments: &[Value], names: [&str; N]) -> Result<[Value; N], Error> {
    let (positional, named): (&[Value], Kwargs) = minijinja::value::from_args(arguments)?;
    if positional.len() > N {
        return Err(ErrorKind::TooManyArguments.into());
    }
    let bound = std::array::from_fn(|index| {
        positional.get(index).cloned().or_else(|| named.get(names[index]).ok()).unwrap_or(Value::from(()))
    });
    named.assert_all_used()?;
    Ok(bound)
}
