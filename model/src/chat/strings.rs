//! The methods of Python's strings that MiniJinja's `pycompat` lacks, or gives another result for.

use minijinja::{Error, Value};

use super::jinja::{bind, invalid};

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
            let [separator, most_cuts] = bind(arguments, ["sep", "maxsplit"])?;
            let most_parts = most_cuts.as_usize().map_or(usize::MAX, |cuts| cuts.saturating_add(1));
            Value::from_iter(split(text, separator.as_str(), most_parts, name == "rsplit"))
        }
        "splitlines" => Value::from_iter(lines(text, bind(arguments, ["keepends"])?[0].is_true())),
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
        "title" => title(text, |before| !is_cased(before), title_case).into(),
        "capitalize" => title(text, |_| false, title_case).into(),
        "islower" => (text.contains(char::is_lowercase) && !text.contains(char::is_uppercase)).into(),
        "isupper" => (text.contains(char::is_uppercase) && !text.contains(char::is_lowercase)).into(),
        "isspace" => (!text.is_empty() && text.chars().all(is_space)).into(),
        "isalpha" | "isalnum" | "isdigit" | "isnumeric" if text.is_empty() => false.into(),
        _ => return Ok(None),
    }))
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
    let starts = [true].into_iter().chain(text.chars().map(ends_word));
    let case = |(letter, starts): (char, bool)| match starts {
        true => capital(letter),
        false => letter.to_lowercase().to_string(),
    };
    text.chars().zip(starts).map(case).collect()
}

fn split<'a>(text: &'a str, separator: Option<&str>, most_parts: usize, from_end: bool) -> Vec<&'a str> {
    let mut parts = match separator {
        Some(separator) if from_end => text.rsplitn(most_parts, separator).collect(),
        Some(separator) => text.splitn(most_parts, separator).collect(),
        None => words(text, most_parts, from_end),
    };
    if from_end {
        parts.reverse();
    }
    parts
}

/// In the order in which they are cut off.
fn words(mut rest: &str, most_parts: usize, from_end: bool) -> Vec<&str> {
    let mut words = Vec::new();
    loop {
        rest = if from_end { rest.trim_end_matches(is_space) } else { rest.trim_start_matches(is_space) };
        let cut = match from_end {
            true => rest.rsplit_once(is_space).map(|(rest, word)| (word, rest)),
            false => rest.split_once(is_space),
        };
        let Some((word, remaining)) = cut.filter(|_| words.len() + 1 < most_parts) else {
            words.extend(Some(rest).filter(|rest| !rest.is_empty()));
            return words;
        };
        words.push(word);
        rest = remaining;
    }
}

pub(super) fn lines(mut rest: &str, keeps_ends: bool) -> Vec<&str> {
    let ends_line = |letter| matches!(letter, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}');
    let mut lines = Vec::new();
    while let Some((at, end)) = rest.match_indices(ends_line).next() {
        let next = at + if rest[at..].starts_with("\r\n") { 2 } else { end.len() };
        lines.push(&rest[..if keeps_ends { next } else { at }]);
        rest = &rest[next..];
    }
    lines.extend(Some(rest).filter(|rest| !rest.is_empty()));
    lines
}
