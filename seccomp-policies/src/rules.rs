//! A policy, and the rules that it yields for one process.

use std::collections::BTreeSet;
use std::fmt;

use crate::Error;

pub struct Policy {
    pub name: &'static str,
    pub(crate) rules: &'static [Template],
}

pub(crate) struct Template {
    pub subject: Option<&'static str>,
    pub call: &'static str,
    pub number: libc::c_long,
    pub conditions: &'static [Condition],
    pub why: &'static str,
}

pub(crate) struct Condition {
    pub index: u32,
    pub test: Test,
    pub value: Value,
}

pub(crate) enum Value {
    Number(u64),
    Named(&'static str),
}

/// Compares all 64 bits of an argument, unsigned.
#[derive(Clone, Copy, Debug)]
pub enum Test {
    Equal,
    AtLeast,
    AtMost,
    Below,
    MaskedEqual(u64),
}

/// A thing that brings rules of its own, such as a device.
#[derive(Clone, Debug)]
pub struct Subject {
    kind: &'static str,
    label: String,
    values: Vec<(&'static str, u64)>,
}

impl Subject {
    pub fn new(kind: &'static str, label: &str, values: impl Into<Vec<(&'static str, u64)>>) -> Self {
        Self { kind, label: label.to_owned(), values: values.into() }
    }

    fn value(&self, name: &str) -> Option<u64> {
        self.values.iter().find(|(known, _)| *known == name).map(|(_, value)| *value)
    }
}

/// Allows one call when all of its conditions hold.
#[derive(Debug)]
pub struct Rule {
    pub call: &'static str,
    pub(crate) number: i32,
    /// The argument's index, the test and the value.
    pub conditions: Vec<(u32, Test, u64)>,
    why: &'static str,
    label: Option<String>,
}

#[derive(Debug)]
pub struct Rules {
    policy: &'static str,
    rules: Vec<Rule>,
}

impl Policy {
    /// The rules that always hold, and those of each subject.
    pub fn rules(&self, subjects: &[Subject]) -> Result<Rules, Error> {
        let templates = |kind| self.rules.iter().filter(move |template| template.subject == kind);
        let mut rules = templates(None).map(|template| template.fill(None)).collect::<Result<Vec<_>, _>>()?;
        for subject in subjects {
            if templates(Some(subject.kind)).next().is_none() {
                return Err(Error::UnknownSubject { policy: self.name, kind: subject.kind });
            }
            for template in templates(Some(subject.kind)) {
                rules.push(template.fill(Some(subject))?);
            }
        }
        Ok(Rules { policy: self.name, rules })
    }
}

impl Template {
    fn fill(&self, subject: Option<&Subject>) -> Result<Rule, Error> {
        let resolve = |value: &Value| match *value {
            Value::Number(number) => Ok(number),
            Value::Named(name) => {
                subject.and_then(|subject| subject.value(name)).ok_or(Error::MissingValue { call: self.call, name })
            }
        };
        let conditions = self.conditions.iter().map(|it| Ok((it.index, it.test, resolve(&it.value)?)));
        Ok(Rule {
            call: self.call,
            number: i32::try_from(self.number).expect("a call's number is small"),
            conditions: conditions.collect::<Result<_, Error>>()?,
            why: self.why,
            label: subject.map(|subject| subject.label.clone()),
        })
    }
}

impl Rules {
    pub fn iter(&self) -> impl Iterator<Item = &Rule> {
        self.rules.iter()
    }

    pub fn policy(&self) -> &'static str {
        self.policy
    }

    pub fn calls(&self) -> BTreeSet<&'static str> {
        self.iter().map(|rule| rule.call).collect()
    }
}

impl Rule {
    /// The conditions in words, such as `arg0 == 1`.
    pub fn arguments(&self) -> Vec<String> {
        let describe = |(index, test, value): &(u32, Test, u64)| match test {
            Test::Equal => format!("arg{index} == {value}"),
            Test::Below if *value >= 1 << 32 => format!("arg{index} < {value:#x}"),
            Test::Below => format!("arg{index} < {value}"),
            Test::AtLeast if *value >= 1 << 32 => format!("arg{index} >= {value:#x}"),
            Test::AtLeast => format!("arg{index} >= {value}"),
            Test::AtMost => format!("arg{index} <= {value}"),
            Test::MaskedEqual(mask) => format!("arg{index} & {mask:#x} == {value:#x}"),
        };
        self.conditions.iter().map(describe).collect()
    }

    pub fn reason(&self) -> String {
        self.label.as_ref().map_or_else(|| self.why.to_owned(), |label| format!("{label}: {}", self.why))
    }
}

impl fmt::Display for Rules {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let calls = self.calls();
        writeln!(f, "policy {}: {} system calls", self.policy, calls.len())?;
        let arguments =
            |rule: &Rule| if rule.conditions.is_empty() { "any".to_owned() } else { rule.arguments().join(", ") };
        let width = self.iter().map(|rule| arguments(rule).len()).max().unwrap_or(0);
        for call in calls {
            for rule in self.iter().filter(|rule| rule.call == call) {
                writeln!(f, "  {call:<16}{:<width$}  {}", arguments(rule), rule.reason())?;
            }
        }
        Ok(())
    }
}
