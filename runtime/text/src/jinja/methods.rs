//! Python's methods of strings, lists and dicts, where MiniJinja's `pycompat` has none or a part.

use minijinja::value::{Kwargs, Tuple, ValueKind, from_args};
use minijinja::{Error, State, Value};
use minijinja_contrib::pycompat;

use super::limits::{check_bytes, refusal};
use super::repr;

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Left,
    Right,
}

pub fn call(
    state: &mut State,
    value: &Value,
    method: &str,
    args: &[Value],
) -> Result<Value, Error> {
    let result = match (value.kind(), value.as_str(), method) {
        (_, Some(text), _) => string_method(state, text, method, args)?,
        // Nothing can change a list or a dict.
        (ValueKind::Seq | ValueKind::Map, _, "copy") => Some(value.clone()),
        (ValueKind::Seq, _, "index") => {
            let (wanted,): (&Value,) = from_args(args)?;
            let index = value.try_iter()?.position(|item| item == *wanted);
            Some(index.ok_or_else(|| refusal("the item is not in the list"))?.into())
        }
        _ => None,
    };
    result.map_or_else(|| pycompat::unknown_method_callback(state, value, method, args), Ok)
}

/// None leaves the call to `pycompat`.
fn string_method(
    state: &State,
    text: &str,
    method: &str,
    args: &[Value],
) -> Result<Option<Value>, Error> {
    let argument = || from_args::<(&str,)>(args).map(|(argument,)| argument);
    let is_all = |test: fn(char) -> bool| !text.is_empty() && text.chars().all(test);
    Ok(Some(match method {
        "split" => split(text, args, Side::Left)?,
        "rsplit" => split(text, args, Side::Right)?,
        "splitlines" => split_lines(text, args)?,
        "partition" => partition(text, argument()?, Side::Left),
        "rpartition" => partition(text, argument()?, Side::Right),
        "strip" | "lstrip" | "rstrip" => strip(text, method, args)?.into(),
        "removeprefix" => text.strip_prefix(argument()?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(argument()?).unwrap_or(text).into(),
        "find" | "rfind" | "index" | "rindex" | "count" | "startswith" | "endswith" => {
            search(text, method, args)?
        }
        "ljust" | "rjust" | "center" => pad(text, method, args)?.into(),
        "zfill" => zero_fill(text, args)?.into(),
        "expandtabs" => expand_tabs(text, args)?.into(),
        "title" => title(text).into(),
        "swapcase" => swap_case(text).into(),
        "casefold" => {
            text.to_uppercase().chars().flat_map(char::to_lowercase).collect::<String>().into()
        }
        "istitle" => (text.chars().any(is_cased) && title(text) == text).into(),
        "isspace" => is_all(is_space).into(),
        "isdecimal" => is_all(|character| character.is_ascii_digit()).into(),
        "isprintable" => text.chars().all(repr::is_printable).into(),
        "isidentifier" => {
            let is_word = is_all(|character| character.is_alphanumeric() || character == '_');
            (is_word && !text.starts_with(char::is_numeric)).into()
        }
        "format" => return check_format(state, text, args).map(|()| None),
        _ => return Ok(None),
    }))
}

/// Python also counts the four separators of ASCII.
fn is_space(character: char) -> bool {
    character.is_whitespace() || matches!(character, '\x1c'..='\x1f')
}

fn is_cased(character: char) -> bool {
    character.is_lowercase() || character.is_uppercase()
}

fn split(text: &str, args: &[Value], side: Side) -> Result<Value, Error> {
    let (separator, most, options): (Option<&str>, Option<i64>, Kwargs) = from_args(args)?;
    let separator = separator.or(options.get("sep")?);
    let most = most.or(options.get("maxsplit")?).and_then(|most| usize::try_from(most).ok());
    options.assert_all_used()?;
    if separator == Some("") {
        return Err(refusal("the separator is empty"));
    }

    let mut parts = Vec::new();
    let mut rest = text;
    loop {
        // Without a separator, a run of white space is one.
        rest = match (separator, side) {
            (Some(_), _) => rest,
            (None, Side::Left) => rest.trim_start_matches(is_space),
            (None, Side::Right) => rest.trim_end_matches(is_space),
        };
        let cut = match (separator, side) {
            _ if most == Some(parts.len()) => None,
            (Some(separator), Side::Left) => rest.split_once(separator),
            (Some(separator), Side::Right) => rest.rsplit_once(separator),
            (None, Side::Left) => rest.split_once(is_space),
            (None, Side::Right) => rest.rsplit_once(is_space),
        };
        let Some((before, after)) = cut else { break };
        parts.push(if side == Side::Left { before } else { after });
        rest = if side == Side::Left { after } else { before };
        check_bytes(parts.len() * size_of::<Value>())?;
    }
    if separator.is_some() || !rest.is_empty() {
        parts.push(rest);
    }
    if side == Side::Right {
        parts.reverse();
    }
    Ok(parts.into_iter().collect())
}

fn split_lines(text: &str, args: &[Value]) -> Result<Value, Error> {
    const LINE_ENDS: [char; 10] =
        ['\n', '\r', '\x0b', '\x0c', '\x1c', '\x1d', '\x1e', '\u{85}', '\u{2028}', '\u{2029}'];
    let (keep_ends, options): (Option<bool>, Kwargs) = from_args(args)?;
    let keep_ends = keep_ends.or(options.get("keepends")?).unwrap_or(false);
    options.assert_all_used()?;
    let mut lines = Vec::new();
    let mut rest = text;
    while !rest.is_empty() {
        let end = rest.find(LINE_ENDS).unwrap_or(rest.len());
        let next = if rest[end..].starts_with("\r\n") {
            end + 2
        } else {
            rest.ceil_char_boundary(end + 1)
        };
        lines.push(Value::from(&rest[..if keep_ends { next } else { end }]));
        rest = &rest[next..];
        check_bytes(lines.len() * size_of::<Value>())?;
    }
    Ok(lines.into())
}

fn partition(text: &str, separator: &str, side: Side) -> Value {
    let around = |(before, after)| [before, separator, after];
    let parts = match side {
        Side::Left => text.split_once(separator).map_or([text, "", ""], around),
        Side::Right => text.rsplit_once(separator).map_or(["", "", text], around),
    };
    Tuple::from(parts.map(Value::from)).into()
}

fn strip<'a>(text: &'a str, method: &str, args: &[Value]) -> Result<&'a str, Error> {
    let (characters,): (Option<&str>,) = from_args(args)?;
    let is_stripped =
        |character| characters.map_or_else(|| is_space(character), |all| all.contains(character));
    Ok(match method {
        "lstrip" => text.trim_start_matches(is_stripped),
        "rstrip" => text.trim_end_matches(is_stripped),
        _ => text.trim_matches(is_stripped),
    })
}

/// The methods that look for something in `text[start:end]`. Positions count characters.
fn search(text: &str, method: &str, args: &[Value]) -> Result<Value, Error> {
    let (wanted, start, end): (&Value, Option<isize>, Option<isize>) = from_args(args)?;
    let length = text.chars().count();
    let position =
        |index: isize| usize::try_from(index).unwrap_or(length.saturating_add_signed(index));
    let offset = |position| text.char_indices().nth(position).map_or(text.len(), |(at, _)| at);
    let start = start.map_or(0, position);
    let part = &text[..end.map(position).map_or(text.len(), offset)];
    let part = part.get(offset(start)..).filter(|_| start <= length);
    let as_text = |value: &Value| {
        let text = value.as_str().map(str::to_owned);
        text.ok_or_else(|| refusal(format!("{method} needs a string, not {}", value.kind())))
    };

    if let "startswith" | "endswith" = method {
        let choices: Vec<_> = match wanted.kind() {
            ValueKind::Seq => wanted.try_iter()?.map(|choice| as_text(&choice)).collect(),
            _ => as_text(wanted).map(|only| vec![only]),
        }?;
        let matches = |choice: &String| match method {
            "startswith" => part.is_some_and(|part| part.starts_with(choice)),
            _ => part.is_some_and(|part| part.ends_with(choice)),
        };
        return Ok(choices.iter().any(matches).into());
    }
    let wanted = as_text(wanted)?;
    if method == "count" {
        return Ok(part.map_or(0, |part| part.matches(&wanted).count()).into());
    }
    let found = part.and_then(|part| {
        let at = if method.starts_with('r') { part.rfind(&wanted) } else { part.find(&wanted) }?;
        Some(start + part[..at].chars().count())
    });
    match (found, method) {
        (Some(position), _) => Ok(position.into()),
        (None, "find" | "rfind") => Ok(Value::from(-1)),
        (None, _) => Err(refusal("the substring is not found")),
    }
}

/// The characters that `text` lacks to be `width` long.
fn padding(text: &str, width: i64) -> Result<usize, Error> {
    let width = width.max(0) as usize;
    check_bytes(width)?;
    Ok(width.saturating_sub(text.chars().count()))
}

fn pad(text: &str, method: &str, args: &[Value]) -> Result<String, Error> {
    let (width, fill): (i64, Option<char>) = from_args(args)?;
    let padding = padding(text, width)?;
    let left = match method {
        "ljust" => 0,
        "rjust" => padding,
        // An odd character goes to the left if the width is odd too.
        _ if width % 2 == 1 => padding.div_ceil(2),
        _ => padding / 2,
    };
    let fill = fill.unwrap_or(' ').to_string();
    Ok(fill.repeat(left) + text + &fill.repeat(padding - left))
}

fn zero_fill(text: &str, args: &[Value]) -> Result<String, Error> {
    let (width,): (i64,) = from_args(args)?;
    let (sign, digits) = text.split_at(usize::from(text.starts_with(['+', '-'])));
    Ok([sign, &"0".repeat(padding(text, width)?), digits].concat())
}

fn expand_tabs(text: &str, args: &[Value]) -> Result<String, Error> {
    let (tab_size,): (Option<usize>,) = from_args(args)?;
    let tab_size = tab_size.unwrap_or(8);
    check_bytes(text.matches('\t').count().saturating_mul(tab_size))?;
    let mut expanded = String::new();
    let mut column: usize = 0;
    for character in text.chars() {
        if character == '\t' {
            let spaces = column.checked_rem(tab_size).map_or(0, |past| tab_size - past);
            expanded += &" ".repeat(spaces);
            column += spaces;
        } else {
            expanded.push(character);
            column = if matches!(character, '\n' | '\r') { 0 } else { column + 1 };
        }
    }
    Ok(expanded)
}

/// Unlike the filter of this name, it starts a word after anything that is no letter.
fn title(text: &str) -> String {
    let mut titled = String::new();
    let mut is_in_word = false;
    for character in text.chars() {
        if is_in_word {
            titled.extend(character.to_lowercase());
        } else {
            titled.extend(character.to_uppercase());
        }
        is_in_word = is_cased(character);
    }
    titled
}

fn swap_case(text: &str) -> String {
    let swap = |character: char| {
        if character.is_uppercase() {
            character.to_lowercase().to_string()
        } else {
            character.to_uppercase().to_string()
        }
    };
    text.chars().map(swap).collect()
}

/// `pycompat` would allocate any width that a field asks for, and repeat an argument at will.
fn check_format(state: &State, text: &str, args: &[Value]) -> Result<(), Error> {
    let mut longest = 0;
    for argument in args {
        longest = longest.max(repr::str(state, argument)?.len());
    }
    let fields = text.split('{').filter_map(|rest| rest.split_once('}')).map(|(field, _)| field);
    let sizes = fields.flat_map(|field| {
        let (_, spec) = field.split_once(':').unwrap_or_default();
        let numbers = spec.split(|character: char| !character.is_ascii_digit());
        numbers.filter_map(|digits| digits.parse().ok()).chain([longest])
    });
    check_bytes(sizes.fold(0, usize::saturating_add))
}
