//! Cuts text into names, numbers and signs.

use unicode_ident::{is_xid_continue, is_xid_start};

use super::diagnostic::{Checked, Mistake};
use super::source::Span;

const MAX_TOKEN_CHARACTERS: usize = 256;

/// Longer signs come first.
const SIGNS: [&str; 27] = [
    "->", "==", "!=", "<=", ">=", "//", "??", "+=", "*=", "(", ")", "[", "]", "{", "}", ",", ":",
    ".", "=", "<", ">", "+", "-", "*", "/", "%", "^",
];

/// What other languages, and pasted mathematics, write in place of ours.
const FOREIGN: [(&str, &str); 15] = [
    ("**", "a power is written `x ^ 2`"),
    ("/*", "a comment starts with `#`"),
    ("&", "write `and`, or `bit_and(a, b)` for integers"),
    ("|", "write `or`, or `bit_or(a, b)` for integers"),
    ("!", "write `not`"),
    ("?", "a choice is written `if condition then a else b`"),
    (";", "put each statement on a line of its own"),
    ("@", "write `matmul(a, b)` in a graph, or `sum[k](a[i, k] * b[k, j])` in a task"),
    ("−", "write `-`"),
    ("–", "write `-`"),
    ("×", "write `*`"),
    ("·", "write `*`"),
    ("≤", "write `<=`"),
    ("≥", "write `>=`"),
    ("\u{fffd}", "save the file as UTF-8"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TokenKind {
    Word,
    Number,
    Sign,
    End,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Token<'s> {
    pub kind: TokenKind,
    pub text: &'s str,
    pub span: Span,
    pub starts_line: bool,
}

/// The last token is the end.
pub(super) fn tokens(text: &str) -> Checked<Vec<Token<'_>>> {
    let mut tokens: Vec<Token> = Vec::new();
    let (mut start, mut starts_line) = (0, true);
    while let Some(first) = text[start..].chars().next() {
        let rest = &text[start..];
        if first == '#' || first.is_whitespace() {
            starts_line |= first == '\n';
            start += if first == '#' { run(rest, |c| c != '\n') } else { first.len_utf8() };
            continue;
        }
        // In the path `blocks.0.1`, no dot starts a fraction.
        let in_path = tokens.last().is_some_and(|last| last.text == ".");
        let (kind, length) = match first {
            '0'..='9' if in_path => (TokenKind::Number, run(rest, is_xid_continue)),
            '0'..='9' => (TokenKind::Number, number_length(rest)),
            _ if first == '_' || is_xid_start(first) => {
                (TokenKind::Word, run(rest, is_xid_continue))
            }
            _ => (TokenKind::Sign, sign_length(rest).ok_or_else(|| stray(rest, start, first))?),
        };
        let (text, span) = (&rest[..length], Span { start, end: start + length });
        if text.chars().count() > MAX_TOKEN_CHARACTERS {
            return Err(span.mistake(format!(
                "a name or number is past the limit of {MAX_TOKEN_CHARACTERS} characters"
            )));
        }
        tokens.push(Token { kind, text, span, starts_line });
        (start, starts_line) = (span.end, false);
    }
    let end = tokens.last().map_or(0, |last| last.span.end);
    let span = Span { start: end, end };
    tokens.push(Token { kind: TokenKind::End, text: "", span, starts_line: true });
    Ok(tokens)
}

fn run(text: &str, belongs: impl Fn(char) -> bool) -> usize {
    text.find(|c| !belongs(c)).unwrap_or(text.len())
}

/// Takes in any letters that follow, so that `2x` and `1.0f` are reported whole.
fn number_length(text: &str) -> usize {
    let length = run(text, |c| c == '.' || is_xid_continue(c));
    match text[length..].strip_prefix(['+', '-']) {
        Some(exponent) if text[..length].ends_with(['e', 'E']) => {
            length + 1 + run(exponent, is_xid_continue)
        }
        _ => length,
    }
}

fn sign_length(text: &str) -> Option<usize> {
    let sign = SIGNS.into_iter().find(|sign| text.starts_with(sign))?;
    (!text.starts_with("**") && !text.starts_with("/*")).then_some(sign.len())
}

fn stray(text: &str, start: usize, first: char) -> Mistake {
    let refuse = |sign: &str| {
        let span = Span { start, end: start + sign.len() };
        span.mistake(format!("`{}` is not part of the language", sign.escape_debug()))
    };
    match FOREIGN.into_iter().find(|(sign, _)| text.starts_with(sign)) {
        Some((sign, help)) => refuse(sign).help(help),
        None => refuse(&text[..first.len_utf8()]),
    }
}
