//! Parses expressions, by precedence climbing.

use super::diagnostic::Checked;
use super::lexer::{Token, TokenKind};
use super::parser::Parser;
use super::source::Span;
use super::syntax::{Axis, Binding, Form, Name, Operator, Term};
use crate::dsl::Scalar;

/// `a + b + c + …` needs no brackets and is still a deep tree, so it has a limit of its own.
const MAX_HEIGHT: usize = 128;

impl<'s> Parser<'s> {
    pub fn term(&mut self) -> Checked<Term<'s>> {
        self.term_binding(Binding::If)
    }

    /// Reads the indices `i` and `j < n` as the axes that they declare.
    pub fn axes(indices: Vec<Term<'s>>) -> Checked<Vec<Axis<'s>>> {
        let axis = |Term { form, span, .. }| {
            let (name, length) = match *form {
                Form::Name(name) => (Some(name), None),
                Form::Operation(Operator::Less, mut sides) => (sides[0].as_name(), sides.pop()),
                _ => (None, None),
            };
            let mistake = || span.mistake("expected an axis").help("write `i`, or `i < length`");
            Ok(Axis { name: name.ok_or_else(mistake)?, length })
        };
        indices.into_iter().map(axis).collect()
    }

    /// A term whose operators bind at least as tightly as `loosest`.
    fn term_binding(&mut self, loosest: Binding) -> Checked<Term<'s>> {
        self.nested(|parser| {
            let first = parser.peek().span;
            let mut left = parser.prefixed(loosest)?;
            let mut compared = false;
            while let Some(operator) = (Operator::INFIX.into_iter())
                .find(|operator| parser.at(operator.sign()) && operator.binding() >= loosest)
            {
                let (sign, compares) =
                    (parser.advance(), operator.binding() == Binding::Comparison);
                if compared && compares {
                    let mistake = sign.span.mistake("comparisons cannot be chained");
                    return Err(mistake.help("write `a < b and b < c`"));
                }
                if sign.starts_line && operator == Operator::FloorDivide {
                    let mistake = sign.span.mistake("a line cannot start with `//`");
                    return Err(mistake.help("a comment starts with `#`"));
                }
                compared = compares;
                let right = parser.term_binding(operator.sides()[1])?;
                left = parser.finish(first, Form::Operation(operator, vec![left, right]))?;
            }
            Ok(left)
        })
    }

    fn prefixed(&mut self, loosest: Binding) -> Checked<Term<'s>> {
        let first = self.peek().span;
        let Some(operator) = [Operator::If, Operator::Not, Operator::Negate]
            .into_iter()
            .find(|operator| self.at(operator.sign()) && operator.binding() >= loosest)
        else {
            return self.atom();
        };
        self.advance();
        let mut operands = vec![self.term_binding(operator.binding())?];
        if operator == Operator::If {
            for word in ["then", "else"] {
                let help = "a choice is written `if condition then a else b`";
                self.expect(word).map_err(|mistake| mistake.help(help))?;
                operands.push(self.term()?);
            }
        }
        self.finish(first, Form::Operation(operator, operands))
    }

    fn atom(&mut self) -> Checked<Term<'s>> {
        let first = self.peek();
        let form = match first.text {
            "(" => return self.bracketed(),
            "[" => Form::List(self.list(["[", "]"], Self::term)?),
            "true" | "false" => Form::Truth(self.advance().text == "true"),
            _ if first.kind == TokenKind::Number => Form::Number(number(self.advance())?),
            _ if self.at_name() => self.named()?,
            _ => return Err(self.expected("a value")),
        };
        self.finish(first.span, form)
    }

    fn bracketed(&mut self) -> Checked<Term<'s>> {
        let open = self.expect("(")?;
        let inner = self.term()?;
        self.expect(")").map_err(|mistake| mistake.see(open, "opened here"))?;
        Ok(inner)
    }

    fn named(&mut self) -> Checked<Form<'s>> {
        let name = self.name()?;
        if self.at("(") {
            return self.call(name);
        }
        if !self.at("[") {
            return Ok(Form::Name(name));
        }
        let indices = self.list(["[", "]"], Self::term)?;
        if self.at("(") {
            let axes = Self::axes(indices)?;
            return Ok(Form::Over { function: name, axes, term: self.bracketed()? });
        }
        if self.at("[") {
            let help = format!("write all the indices together, as in `{}[i, j]`", name.text);
            return Err(self.expected("an operator").help(help));
        }
        let fill = self.eat("??").then(|| self.term_binding(Binding::Negation)).transpose()?;
        Ok(Form::Element { tensor: name, indices, fill })
    }

    fn call(&mut self, function: Name<'s>) -> Checked<Form<'s>> {
        let (mut operands, mut options) = (Vec::new(), Vec::new());
        self.list(["(", ")"], |parser| {
            if parser.peek_second().text == "=" && parser.at_name() {
                let name = parser.name()?;
                parser.advance();
                options.push((name, parser.term()?));
            } else if options.is_empty() {
                operands.push(parser.term()?);
            } else {
                return Err(parser.expected("an option").help("operands come before options"));
            }
            Ok(())
        })?;
        Ok(Form::Call { function, operands, options })
    }

    fn finish(&self, first: Span, form: Form<'s>) -> Checked<Term<'s>> {
        let height = 1 + form.parts().iter().map(|part| part.height).max().unwrap_or(0);
        let span = self.since(first);
        if height > MAX_HEIGHT {
            let message = format!("this is past the limit of {MAX_HEIGHT} operations in a chain");
            return Err(span.mistake(message).help("give a part of it a name"));
        }
        Ok(Term { form: Box::new(form), span, height })
    }
}

fn number(Token { text, span, .. }: Token) -> Checked<Scalar> {
    let too_large = || span.mistake(format!("`{text}` is too large"));
    if text.bytes().all(|byte| byte.is_ascii_digit()) {
        return text.parse().map(Scalar::Int).map_err(|_| too_large());
    }
    match text.parse::<f64>() {
        Ok(value) if value.is_finite() => Ok(Scalar::Float(value)),
        Ok(_) => Err(too_large().help("infinity is `inf`")),
        Err(_) => Err(span
            .mistake(format!("`{text}` is not a number"))
            .help("numbers look like `12`, `0.5` and `1e-5`, and a product needs its `*`")),
    }
}
