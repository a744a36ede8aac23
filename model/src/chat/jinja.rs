//! The Jinja environment of transformers: what it adds to MiniJinja's, and where the two would differ.

use jiff::civil::Date;
use jiff::fmt::strtime::{BrokenDownTime, Config, PosixCustom};
use minijinja::value::{Rest, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, Value, filters};
use minijinja_contrib::globals;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::arguments::{bind, invalid};
use super::strings::LineEnds;
use super::{python, strings};

const URL_ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_').remove(b'~');

/// `strftime_now` shows the start of `date`, so that a conversation has the same tokens all day.
pub(super) fn render(source: &str, variables: Value, date: Option<Date>, max_steps: u64) -> Result<String, Error> {
    let mut environment = Environment::new();
    environment.set_fuel(Some(max_steps));
    environment.set_trim_blocks(true);
    environment.set_lstrip_blocks(true);
    environment.set_formatter(|output, _, value| Ok(output.write_str(&python::text(value))?));
    environment.set_unknown_method_callback(method);
    environment.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
    environment.add_function("joiner", globals::joiner);
    environment.add_function("cycler", |Rest(items): Rest<Value>| globals::cycler(items));
    if let Some(date) = date {
        environment.add_function("strftime_now", move |format: &str| strftime(date, format));
    }
    add_filters(&mut environment);
    add_tests(&mut environment);
    // Jinja reads every kind of line end as `\n`.
    let source = source.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    environment.render_str(&without_generation_tags(&source), variables)
}

fn strftime(date: Date, format: &str) -> Result<String, Error> {
    // Python's `datetime.now()` has no zone to show.
    let format: Vec<String> = format.split("%%").map(|part| part.replace("%Z", "").replace("%z", "")).collect();
    let config = Config::new().custom(PosixCustom::new()).lenient(true);
    BrokenDownTime::from(date.at(0, 0, 0, 0)).to_string_with_config(&config, format.join("%%")).map_err(invalid)
}

fn method(state: &State<'_, '_>, value: &Value, name: &str, arguments: &[Value]) -> Result<Value, Error> {
    if value.is_undefined() {
        return Err(ErrorKind::UndefinedError.into());
    }
    if let Some(text) = value.as_str()
        && let Some(result) = strings::method(text, name, arguments)?
    {
        return Ok(result);
    }
    match (value.kind(), name, arguments) {
        (ValueKind::Seq | ValueKind::Iterable, "index", [wanted]) => {
            let index = value.try_iter()?.position(|item| item == *wanted);
            index.map(Value::from).ok_or_else(|| invalid("the item is not in the list"))
        }
        (ValueKind::Seq | ValueKind::Map, "copy", []) => Ok(value.clone()),
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, name, arguments),
    }
}

fn add_filters(environment: &mut Environment<'_>) {
    environment.add_filter("tojson", |value: &Value, arguments: Rest<Value>| python::json(value, &arguments));
    environment.add_filter("string", |value: &Value| python::text(value));
    for (filter, method) in [("trim", "strip"), ("replace", "replace"), ("capitalize", "capitalize")] {
        environment.add_filter(filter, move |state: &State<'_, '_>, value: &Value, arguments: Rest<Value>| {
            self::method(state, &python::text(value).into(), method, &arguments)
        });
    }
    environment.add_filter("title", |value: &Value| {
        let ends_word = |before| strings::is_space(before) || "-({[<".contains(before);
        strings::title(&python::text(value), ends_word, |letter| letter.to_uppercase().collect())
    });
    environment.add_filter("wordcount", |text: &str| {
        text.split(|letter: char| !letter.is_alphanumeric() && letter != '_').filter(|word| !word.is_empty()).count()
    });
    environment.add_filter("int", |state: &State<'_, '_>, value: &Value, arguments: Rest<Value>| {
        let [default] = bind(&arguments, ["default"])?;
        let value = value.as_str().map_or(value.clone(), |text| text.trim().into());
        let default = if arguments.is_empty() { 0.into() } else { default };
        if value.is_none() {
            return Ok(default);
        }
        Ok::<_, Error>(filters::int(state, &value).unwrap_or(default))
    });
    environment.add_filter("center", |value: &Value, arguments: Rest<Value>| {
        let [width] = bind(&arguments, ["width"])?;
        strings::pad(&python::text(value), "center", &[width.as_usize().unwrap_or(80).into()])
    });
    environment.add_filter("urlencode", |text: &str| utf8_percent_encode(text, URL_ESCAPED).to_string());
    environment.add_filter("round", round);
    environment.add_filter("indent", indent);
    environment.add_filter("join", join);
    environment.add_filter("truncate", truncate);
    for name in ["escape", "e"] {
        environment.add_filter(name, |value: &Value| {
            let entities = [("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("'", "&#39;"), ("\"", "&#34;")];
            entities.into_iter().fold(python::text(value), |text, (sign, entity)| text.replace(sign, entity))
        });
    }
    for name in ["length", "count"] {
        environment.add_filter(name, |value: &Value| if value.is_undefined() { Ok(0) } else { filters::length(value) });
    }
    environment.add_filter("items", |value: &Value| {
        if value.is_undefined() { Ok(Value::from(Vec::<Value>::new())) } else { filters::items(value) }
    });
    for name in ["default", "d"] {
        environment.add_filter(name, |value: &Value, arguments: Rest<Value>| {
            let [default, boolean] = bind(&arguments, ["default_value", "boolean"])?;
            let default = if arguments.is_empty() { Value::from("") } else { default };
            let is_absent = value.is_undefined() || (boolean.is_true() && !value.is_true());
            Ok::<_, Error>(if is_absent { default } else { value.clone() })
        });
    }
}

/// Python rounds the exact value, and ties to even, as Rust's formatting does.
fn round(number: &Value, arguments: Rest<Value>) -> Result<Value, Error> {
    let [precision] = bind(&arguments, ["precision"])?;
    if number.is_integer() {
        return Ok(number.clone());
    }
    let digits = precision.as_usize().unwrap_or(0).min(400);
    format!("{:.digits$}", f64::try_from(number.clone())?).parse::<f64>().map(Value::from).map_err(invalid)
}

fn indent(text: &str, arguments: Rest<Value>) -> Result<String, Error> {
    let [width, first, blank] = bind(&arguments, ["width", "first", "blank"])?;
    let margin = width.as_str().map_or_else(|| " ".repeat(width.as_usize().unwrap_or(4).min(256)), String::from);
    let indented = |(index, line): (usize, &str)| {
        let is_indented = if index == 0 { first.is_true() } else { blank.is_true() || !line.is_empty() };
        format!("{}{line}", if is_indented { &margin } else { "" })
    };
    let text = format!("{text}\n");
    Ok(strings::lines(&text, LineEnds::Drop).into_iter().enumerate().map(indented).collect::<Vec<_>>().join("\n"))
}

fn join(items: &Value, arguments: Rest<Value>) -> Result<String, Error> {
    let [separator, attribute] = bind(&arguments, ["d", "attribute"])?;
    let text = |item: Value| Ok(python::text(&if attribute.is_none() { item } else { item.get_item(&attribute)? }));
    let texts: Vec<String> = items.try_iter()?.map(text).collect::<Result<_, Error>>()?;
    Ok(texts.join(separator.as_str().unwrap_or_default()))
}

fn truncate(text: &str, arguments: Rest<Value>) -> Result<String, Error> {
    let [length, cuts_words, end, leeway] = bind(&arguments, ["length", "killwords", "end", "leeway"])?;
    let length = length.as_usize().unwrap_or(255);
    let end = end.as_str().unwrap_or("...");
    if text.chars().count() <= length.saturating_add(leeway.as_usize().unwrap_or(5)) {
        return Ok(text.into());
    }
    let kept: String = text.chars().take(length.saturating_sub(end.chars().count())).collect();
    match kept.rsplit_once(' ') {
        Some((whole_words, _)) if !cuts_words.is_true() => Ok(format!("{whole_words}{end}")),
        _ => Ok(format!("{kept}{end}")),
    }
}

/// Templates ask these of `tools`, which is `none`, and of `content`, which is a string.
fn add_tests(environment: &mut Environment<'_>) {
    use ValueKind::{Bool, Iterable, Map, Number, Seq, String, Undefined};
    environment.add_test("iterable", |value: &Value| matches!(value.kind(), Undefined | String | Seq | Map | Iterable));
    // MiniJinja makes iterables of slices and sums, which are lists in Python.
    environment.add_test("sequence", |value: &Value| value.is_undefined() || value.len().is_some());
    environment.add_test("number", |value: &Value| matches!(value.kind(), Number | Bool));
}

/// `{% generation %}` only marks the assistant's part for training. It becomes a block that always
/// renders, so that the white space around it is treated alike.
fn without_generation_tags(source: &str) -> String {
    let rewrite = |rest: &str| {
        let tag = rest.split_once("%}").map_or("", |(tag, _)| tag);
        match tag.trim_matches(['-', '+']).trim() {
            "generation" => rest.replacen("generation", "with", 1),
            "endgeneration" => rest.replacen("endgeneration", "endwith", 1),
            _ => rest.into(),
        }
    };
    source.split("{%").map(rewrite).collect::<Vec<_>>().join("{%")
}
