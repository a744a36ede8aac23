//! Writes values as Python's `str` and `json.dumps` do.

use minijinja::value::ValueKind;
use minijinja::{Error, Value};

use super::arguments::{bind, invalid};
use crate::tokenizer::PLACEHOLDERS;

/// Python's `str`.
pub(super) fn text(value: &Value) -> String {
    let repr = |value: &Value| value.as_str().map_or_else(|| text(value), quoted);
    match value.kind() {
        ValueKind::Seq | ValueKind::Iterable => {
            let items: Vec<String> = value.try_iter().into_iter().flatten().map(|item| repr(&item)).collect();
            format!("[{}]", items.join(", "))
        }
        ValueKind::Map => {
            let fields: Vec<String> =
                fields(value).iter().map(|(key, value)| format!("{}: {}", repr(key), repr(value))).collect();
            format!("{{{}}}", fields.join(", "))
        }
        ValueKind::Number if !value.is_integer() => {
            f64::try_from(value.clone()).map_or_else(|_| value.to_string(), float)
        }
        _ => value.to_string(),
    }
}

fn fields(map: &Value) -> Vec<(Value, Value)> {
    map.as_object().and_then(|map| map.try_iter_pairs()).into_iter().flatten().collect()
}

/// Rust takes to exponents where Python does, but writes them without a plus or a leading zero.
fn float(number: f64) -> String {
    let text = format!("{number:?}").to_lowercase();
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

/// Python's `repr` of a string.
fn quoted(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    // After a first character, Rust escapes just those that Python calls unprintable.
    let prints = |letter: char| PLACEHOLDERS.contains(&letter) || format!(" {letter}").escape_debug().count() == 2;
    let escape = |letter: char| match (letter, u32::from(letter)) {
        ('\n' | '\r' | '\t' | '\\', _) => letter.escape_default().to_string(),
        _ if letter == quote => format!("\\{quote}"),
        (' '..='~', _) => letter.into(),
        _ if prints(letter) => letter.into(),
        (_, code @ ..0x100) => format!("\\x{code:02x}"),
        (_, code @ ..0x1_0000) => format!("\\u{code:04x}"),
        (_, code) => format!("\\U{code:08x}"),
    };
    format!("{quote}{}{quote}", text.chars().map(escape).collect::<String>())
}

/// The `tojson` of transformers, which unlike Jinja's escapes no HTML and sorts no keys.
pub(super) fn json(value: &Value, arguments: &[Value]) -> Result<String, Error> {
    let [ensure_ascii, indent, separators, sort_keys] =
        bind(arguments, ["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let indent = match indent.as_i64() {
        Some(spaces) => Some(" ".repeat(spaces.clamp(0, 256) as usize)),
        None => indent.as_str().map(String::from),
    };
    let mut style = JsonStyle {
        ensure_ascii: ensure_ascii.is_true(),
        comma: if indent.is_some() { "," } else { ", " }.into(),
        colon: ": ".into(),
        indent,
        sort_keys: sort_keys.is_true(),
    };
    if !separators.is_none() {
        style.comma = separators.get_item_by_index(0)?.to_string();
        style.colon = separators.get_item_by_index(1)?.to_string();
    }
    style.write(value, 0)
}

struct JsonStyle {
    ensure_ascii: bool,
    indent: Option<String>,
    comma: String,
    colon: String,
    sort_keys: bool,
}

impl JsonStyle {
    fn write(&self, value: &Value, depth: usize) -> Result<String, Error> {
        match value.kind() {
            ValueKind::None => Ok("null".into()),
            ValueKind::Bool => Ok(value.is_true().to_string()),
            ValueKind::Number => Ok(text(value).replace("inf", "Infinity").replace("nan", "NaN")),
            ValueKind::String => Ok(self.string(&value.to_string())),
            ValueKind::Seq | ValueKind::Iterable => {
                let items: Vec<_> =
                    value.try_iter()?.map(|item| self.write(&item, depth + 1)).collect::<Result<_, _>>()?;
                Ok(format!("[{}]", self.lay_out(&items, depth)))
            }
            ValueKind::Map => {
                let mut fields = fields(value);
                if self.sort_keys {
                    fields.sort();
                }
                let field = |(key, value): &(Value, Value)| {
                    let key = key.as_str().map_or_else(|| self.write(key, 0), |key| Ok(key.into()))?;
                    Ok(format!("{}{}{}", self.string(&key), self.colon, self.write(value, depth + 1)?))
                };
                let fields: Vec<_> = fields.iter().map(field).collect::<Result<_, Error>>()?;
                Ok(format!("{{{}}}", self.lay_out(&fields, depth)))
            }
            other => Err(invalid(format!("tojson cannot write a value that is {other}"))),
        }
    }

    fn lay_out(&self, items: &[String], depth: usize) -> String {
        if items.is_empty() {
            return String::new();
        }
        let Some(indent) = &self.indent else { return items.join(&self.comma) };
        let inner = format!("\n{}", indent.repeat(depth + 1));
        format!("{inner}{}\n{}", items.join(&format!("{}{inner}", self.comma)), indent.repeat(depth))
    }

    fn string(&self, text: &str) -> String {
        let quoted = serde_json::Value::from(text).to_string();
        if self.ensure_ascii { quoted.chars().map(escape_non_ascii).collect() } else { quoted }
    }
}

fn escape_non_ascii(letter: char) -> String {
    if letter <= '~' || PLACEHOLDERS.contains(&letter) {
        return letter.into();
    }
    letter.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect()
}
