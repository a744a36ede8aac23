//! The methods of Python's strings that MiniJinja's `pycompat` lacks, or gives another result for.

use minijinja::{Error, Value};

use super::arguments::{bind, invalid};

const MAX_PADDED_CHARS: usize = 4096;

/// The end of a text at which splitting begins.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Side {
    Left,
    Right,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum LineEnds {
    Keep,
    Drop,
}

/// `None` leaves the method to `pycompat`.
pub(super) fn method(text: &str, name: &str, arguments: &[Value]) -> Result<Option<Value>, Error> {
    let argument = || {
        let [value] = bind(arguments, ["text"])?;
        value.as_str().map(String::from).ok_or_else(|| invalid(format!("{name} takes a string")))
    };
    Ok(Some(match name {
        "strip" | "lstrip" | "rstrip" => {
            let [letters] = bind(arguments, ["chars"])?;
            let is_stripped = |letter| letters.as_str().map_or(is_space(letter), |letters| letters.contains(letter));
            let text = if name == "rstrip" { text } else { text.trim_start_matches(is_stripped) };
            if name == "lstrip" { text } else { text.trim_end_matches(is_stripped) }.into()
        }
        "split" | "rsplit" => {
            let [separator, max_cuts] = bind(arguments, ["sep", "maxsplit"])?;
            let max_parts = max_cuts.as_usize().map_or(usize::MAX, |cuts| cuts.saturating_add(1));
            let side = if name == "rsplit" { Side::Right } else { Side::Left };
            Value::from_iter(split(text, separator.as_str(), max_parts, side))
        }
        "splitlines" => {
            let [keeps_ends] = bind(arguments, ["keepends"])?;
            let ends = if keeps_ends.is_true() { LineEnds::Keep } else { LineEnds::Drop };
            Value::from_iter(lines(text, ends))
        }
        "partition" | "rpartition" => {
            let separator = argument()?;
            let (cut, uncut) = match name {
                "partition" => (text.split_once(&separator), [text, "", ""]),
                _ => (text.rsplit_once(&separator), ["", "", text]),
            };
            Value::from_iter(cut.map_or(uncut, |(before, after)| [before, &separator, after]))
        }
        "removeprefix" => text.strip_prefix(&argument()?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(&argument()?).unwrap_or(text).into(),
        "count" => text.matches(&argument()?).count().into(),
        // Python counts characters, as slices do, and not bytes.
        "find" | "rfind" | "index" | "rindex" => {
            let found = if name.starts_with('r') { text.rfind(&argument()?) } else { text.find(&argument()?) };
            match found {
                Some(at) => text[..at].chars().count().into(),
                None if name.ends_with("find") => (-1).into(),
                None => return Err(invalid("the substring is not found")),
            }
        }
        "center" | "ljust" | "rjust" => pad(text, name, arguments)?.into(),
        "title" => title(text, |before| !is_cased(before), title_case).into(),
        "capitalize" => title(text, |_| false, title_case).into(),
        "islower" => (text.contains(char::is_lowercase) && !text.contains(char::is_uppercase)).into(),
        "isupper" => (text.contains(char::is_uppercase) && !text.contains(char::is_lowercase)).into(),
        "isspace" => (!text.is_empty() && text.chars().all(is_space)).into(),
        "isalpha" | "isalnum" | "isdigit" | "isnumeric" if text.is_empty() => false.into(),
        _ => return Ok(None),
    }))
}

/// `center`, `ljust` or `rjust`.
pub(super) fn pad(text: &str, name: &str, arguments: &[Value]) -> Result<String, Error> {
    let [width, fill] = bind(arguments, ["width", "fillchar"])?;
    let width = width.as_usize().unwrap_or(0);
    if width > MAX_PADDED_CHARS {
        return Err(invalid(format!("{name} pads to at most {MAX_PADDED_CHARS} characters")));
    }
    let margin = width.saturating_sub(text.chars().count());
    let left = match name {
        "ljust" => 0,
        "rjust" => margin,
        // Python puts an odd character on the left if the width is odd too.
        _ => margin / 2 + (margin & width & 1),
    };
    let fill = fill.as_str().unwrap_or(" ");
    Ok(format!("{}{text}{}", fill.repeat(left), fill.repeat(margin - left)))
}

/// Python counts the four separators of ASCII as white space too.
pub(super) fn is_space(letter: char) -> bool {
    letter.is_whitespace() || ('\x1c'..='\x1f').contains(&letter)
}

fn is_cased(letter: char) -> bool {
    letter.is_lowercase() || letter.is_uppercase()
}

/// The upper case of a ligature is several letters, of which only the first is a capital here.
fn title_case(letter: char) -> String {
    let mut letters = letter.to_uppercase();
    letters.next().into_iter().chain(letters.flat_map(char::to_lowercase)).collect()
}

/// A `capital` at the start and after each character that `ends_word`, and lower case elsewhere.
pub(super) fn title(text: &str, ends_word: impl Fn(char) -> bool, capital: fn(char) -> String) -> String {
    let mut titled = String::new();
    let mut starts_word = true;
    for letter in text.chars() {
        if starts_word {
            titled += &capital(letter);
        } else {
            titled.extend(letter.to_lowercase());
        }
        starts_word = ends_word(letter);
    }
    titled
}

fn split<'a>(text: &'a str, separator: Option<&str>, max_parts: usize, side: Side) -> Vec<&'a str> {
    let mut parts = match (separator, side) {
        (Some(separator), Side::Left) => text.splitn(max_parts, separator).collect(),
        (Some(separator), Side::Right) => text.rsplitn(max_parts, separator).collect(),
        (None, _) => words(text, max_parts, side),
    };
    if side == Side::Right {
        parts.reverse();
    }
    parts
}

/// In the order in which they are cut off.
fn words(mut rest: &str, max_parts: usize, side: Side) -> Vec<&str> {
    let mut words = Vec::new();
    loop {
        let cut = match side {
            Side::Left => {
                rest = rest.trim_start_matches(is_space);
                rest.split_once(is_space)
            }
            Side::Right => {
                rest = rest.trim_end_matches(is_space);
                rest.rsplit_once(is_space).map(|(rest, word)| (word, rest))
            }
        };
        match cut {
            Some((word, remaining)) if words.len() + 1 < max_parts => {
                words.push(word);
                rest = remaining;
            }
            _ => break,
        }
    }
    if !rest.is_empty() {
        words.push(rest);
    }
    words
}

pub(super) fn lines(mut rest: &str, ends: LineEnds) -> Vec<&str> {
    let ends_line = |letter| matches!(letter, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}');
    let mut lines = Vec::new();
    while let Some((at, end)) = rest.match_indices(ends_line).next() {
        let next = at + if rest[at..].starts_with("\r\n") { 2 } else { end.len() };
        lines.push(&rest[..if ends == LineEnds::Keep { next } else { at }]);
        rest = &rest[next..];
    }
    if !rest.is_empty() {
        lines.push(rest);
    }
    lines
}
