//! Mistakes in the `INFERRUM_*` variables that stand for flags. No message here shows a variable's
//! value, which may come from a Secret.

use std::env;
use std::error::Error as _;

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{Arg, Command};

const PREFIX: &str = "INFERRUM_";

/// A warning for each `INFERRUM_*` variable that stands for no flag.
pub fn unknown_variables(command: &Command) -> Vec<String> {
    let known: Vec<&str> = flags(command).filter_map(|flag| flag.get_env()?.to_str()).collect();
    let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let unknown = names.filter(|name| name.starts_with(PREFIX) && !known.contains(&name.as_str()));
    let warn = |name: String| {
        let nearest = known.iter().min_by_key(|known| strsim::damerau_levenshtein(known, &name))?;
        Some(format!("{name} is ignored, since there is no such setting; the nearest is {nearest}"))
    };
    unknown.filter_map(warn).collect()
}

/// If `error` quotes the value of a variable, returns one that names the variable instead.
pub fn without_variable_value(mut command: Command, error: clap::Error) -> clap::Error {
    // A flag can be displayed only once its command is built.
    command.build();
    let text = |kind| error.get(kind).map(ContextValue::to_string);
    let Some((flag, value)) = text(ContextKind::InvalidArg).zip(text(ContextKind::InvalidValue))
    else {
        return error;
    };
    let variable = flags(&command).filter(|it| it.to_string() == flag).find_map(Arg::get_env);
    let Some(variable) = variable.filter(|name| env::var(name).is_ok_and(|it| it.contains(&value)))
    else {
        return error;
    };
    let choices = text(ContextKind::ValidValue).filter(|choices| !choices.is_empty());
    let expected = match (choices, error.source()) {
        (Some(choices), _) => format!(": expected one of {choices}"),
        (None, Some(cause)) => format!(": {cause}"),
        (None, None) => String::new(),
    };
    let message = format!("{} has an invalid value{expected}\n", variable.display());
    clap::Error::raw(ErrorKind::ValueValidation, message)
}

/// A parser for whole numbers. Unlike clap's own, it does not repeat a number that it refuses.
pub fn whole_number<T>(min: T, max: T) -> impl Fn(&str) -> Result<T, String> + Clone
where
    T: std::str::FromStr + std::fmt::Display + PartialOrd + Copy,
{
    move |text| {
        let number = text.parse().ok().filter(|number| (min..=max).contains(number));
        number.ok_or_else(|| format!("expected a whole number from {min} to {max}"))
    }
}

fn flags(command: &Command) -> impl Iterator<Item = &Arg> {
    command.get_arguments().chain(command.get_subcommands().flat_map(Command::get_arguments))
}
