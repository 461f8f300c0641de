//! Parses definitions and statements, by recursive descent.
//!
//! A statement starts on a new line and continues for as long as the grammar allows, so it needs no
//! terminator. The keywords that start statements are contextual: one counts as a keyword only when
//! a name follows it. So the language can gain a statement without breaking a program that uses
//! that word as a name.

mod cursor;
mod expression;

use super::diagnostic::ParseResult;
use super::lexer::{Token, TokenKind};
use super::source::Span;
use super::syntax::{
    Branch, Constant, DTYPES, Definition, GraphStatement, Input, Name, Node, Program, Repeat, Scan,
    Scatter, TaskStatement, Term, UPDATES, dtype_named,
};
use cursor::Parser;

pub(super) fn parse(text: &str) -> ParseResult<Program<'_>> {
    let mut parser = Parser::new(text)?;
    let mut program = Program::default();
    while parser.peek().kind != TokenKind::End {
        if parser.eat("let") {
            program.constants.push(parser.constant()?);
        } else if parser.eat("task") {
            program.tasks.push(parser.definition(Parser::task_statement)?);
        } else if parser.eat("graph") {
            let graph = parser.definition(Parser::graph_statement)?;
            if let Some(first) = &program.graph {
                let error = graph.name.span.error("a program has only one graph");
                return Err(error.label(first.name.span, "the first is here"));
            }
            program.graph = Some(graph);
        } else {
            let error = parser.expected("`task`, `graph` or `let`");
            return Err(match parser.peek() {
                Token { kind: TokenKind::Identifier, text, .. } => {
                    error.suggest(text, ["task", "graph", "let"])
                }
                _ => error,
            });
        }
    }
    Ok(program)
}

impl<'s> Parser<'s> {
    fn constant(&mut self) -> ParseResult<Constant<'s>> {
        let name = self.name()?;
        if self.at("[") {
            let error = self.expected("`=`");
            return Err(error.help("`let` names a number; a node needs no `let`"));
        }
        self.expect("=")?;
        Ok(Constant { name, value: self.term()? })
    }

    fn definition<S>(
        &mut self,
        statement: fn(&mut Self) -> ParseResult<S>,
    ) -> ParseResult<Definition<'s, S>> {
        let name = self.name()?;
        let inputs = self.list(["(", ")"], Self::input)?;
        self.expect("->").map_err(|error| error.help("name the outputs, as in `-> out`"))?;
        Ok(Definition {
            name,
            inputs,
            outputs: self.comma_separated(Self::name)?,
            body: self.block(statement)?,
        })
    }

    fn input(&mut self) -> ParseResult<Input<'s>> {
        let name = self.name()?;
        let example = format!("give it a type, as in `{}: f32[rows, columns]`", name.text);
        self.expect(":").map_err(|error| error.help(example))?;
        let Name { text, span } = self.name()?;
        let dtype = dtype_named(text).ok_or_else(|| {
            let all = DTYPES.map(|dtype| dtype.to_string()).join(", ");
            span.error(format!("`{text}` is not a type")).help(format!("the types are {all}"))
        })?;
        Ok(Input { name, dtype, sizes: self.subscript()? })
    }

    fn block<S>(&mut self, statement: fn(&mut Self) -> ParseResult<S>) -> ParseResult<Vec<S>> {
        let open = self.expect("{")?;
        let mut body = Vec::new();
        while !self.eat("}") {
            if self.peek().kind == TokenKind::End
                || self.at_keyword("task")
                || self.at_keyword("graph")
            {
                return Err(self.expected("`}`").label(open, "this is never closed"));
            }
            if !body.is_empty() && !self.peek().starts_line {
                return Err(self.expected("an operator or a new line"));
            }
            body.push(self.nested(statement)?);
        }
        Ok(body)
    }

    fn task_statement(&mut self) -> ParseResult<TaskStatement<'s>> {
        if self.eat_keyword("let") {
            return self.constant().map(TaskStatement::Let);
        }
        if self.eat_keyword("scan") {
            return self.scan().map(TaskStatement::Scan);
        }
        if self.eat_keyword("scatter") {
            return self.scatter().map(TaskStatement::Scatter);
        }
        self.node().map(TaskStatement::Node)
    }

    fn node(&mut self) -> ParseResult<Node<'s>> {
        let (name, axes) = (self.name()?, Self::axes(self.subscript()?)?);
        if self.at("+=") || self.at("*=") {
            let help = "a node is given once; write `= sum[k](…)`, or start with `scatter`";
            return Err(self.expected("`=`").help(help));
        }
        self.assignment(name, &["let", "scan", "scatter"])?;
        Ok(Node { name, axes, value: self.term()? })
    }

    fn scan(&mut self) -> ParseResult<Scan<'s>> {
        let state = self.node()?;
        let help = "give the state before the first step, as in `from 0.0`";
        self.expect("from").map_err(|error| error.help(help))?;
        let initial = self.term()?;
        let has_locals = self.peek_second().text == "{" && self.eat("where");
        let locals = if has_locals { self.block(Self::node)? } else { Vec::new() };
        Ok(Scan { state, initial, locals })
    }

    fn scatter(&mut self) -> ParseResult<Scatter<'s>> {
        let (name, target) = (self.name()?, self.subscript()?);
        // `max=` and `min=` are two tokens each.
        let is_named = self.at_name() && self.peek_second().text == "=";
        let operator = format!("{}{}", self.peek().text, if is_named { "=" } else { "" });
        let Some((_, combine)) = UPDATES.into_iter().find(|update| update.0 == operator) else {
            return Err(self.expected("`=`, `+=`, `*=`, `max=` or `min=`"));
        };
        self.advance();
        if is_named {
            self.advance();
        }
        let update = self.term()?;
        let axes = Self::axes(if self.eat("for") {
            self.comma_separated(Self::term)?
        } else {
            Vec::new()
        })?;
        let help = "end with the updates' axes and the tensor to update: `for i, j from base`";
        self.expect("from").map_err(|error| error.help(help))?;
        Ok(Scatter { name, target, combine, update, axes, base: self.name()? })
    }

    /// Consumes the `=` after `first`. If a name comes instead, `first` was probably a misspelling
    /// of one of the keywords `keywords`.
    fn assignment(&mut self, first: Name, keywords: &[&str]) -> ParseResult<Span> {
        if self.at_name() && self.previous().span == first.span {
            let error = first.span.error(format!("`{first}` does not start a statement here"));
            return Err(error.suggest(first.text, keywords.iter().filter(|&&o| o != first.text)));
        }
        self.expect("=")
    }

    fn graph_statement(&mut self) -> ParseResult<GraphStatement<'s>> {
        if self.eat_keyword("let") {
            return self.constant().map(GraphStatement::Let);
        }
        if self.eat_keyword("layer") {
            return Ok(GraphStatement::Layer(self.path()?, self.block(Self::graph_statement)?));
        }
        if self.eat_keyword("size") {
            return self.constant().map(GraphStatement::Size);
        }
        if self.eat("if") {
            return self.branch().map(GraphStatement::If);
        }
        if self.eat_keyword("loop") {
            return self.repeat().map(GraphStatement::Loop);
        }
        let names = self.comma_separated(Self::name)?;
        if self.at("[") {
            let error = self.expected("`=`");
            return Err(error.help("a graph works on whole tensors; write elements in a task"));
        }
        self.assignment(names[0], &["let", "layer", "loop", "size"])?;
        Ok(GraphStatement::Assign(names, self.term()?))
    }

    fn branch(&mut self) -> ParseResult<Branch<'s>> {
        let condition = self.term()?;
        self.expect("->")
            .map_err(|error| error.help("name what both sides define, as in `-> y`"))?;
        let (results, then) =
            (self.comma_separated(Self::name)?, self.block(Self::graph_statement)?);
        self.expect("else")?;
        Ok(Branch { condition, results, sides: [then, self.block(Self::graph_statement)?] })
    }

    fn repeat(&mut self) -> ParseResult<Repeat<'s>> {
        let round = Self::axes(vec![self.term()?])?.remove(0);
        let carried =
            if self.eat("with") { self.comma_separated(Self::constant)? } else { Vec::new() };
        let body = self.block(Self::graph_statement)?;
        let mut clause = |word| {
            if self.eat_keyword(word) {
                self.comma_separated(Self::constant)
            } else {
                Ok(Vec::new())
            }
        };
        let (next, stacked) = (clause("next")?, clause("stack")?);
        let is_named = matches!(self.peek_second().text, "=" | ",");
        let until = (!is_named && self.eat("until")).then(|| self.term()).transpose()?;
        Ok(Repeat { round, carried, body, next, stacked, until })
    }

    fn path(&mut self) -> ParseResult<String> {
        let mut steps = Vec::new();
        while steps.is_empty() || self.eat(".") {
            if !matches!(self.peek().kind, TokenKind::Identifier | TokenKind::Number) {
                return Err(self.expected("a layer's name, such as `blocks.0.up`"));
            }
            steps.push(self.advance().text);
        }
        Ok(steps.join("."))
    }

    /// One item or more, with commas between.
    fn comma_separated<T>(&mut self, item: fn(&mut Self) -> ParseResult<T>) -> ParseResult<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.eat(",") {
            items.push(item(self)?);
        }
        Ok(items)
    }

    /// `[terms]`, which a scalar may leave out.
    fn subscript(&mut self) -> ParseResult<Vec<Term<'s>>> {
        if self.at("[") { self.list(["[", "]"], Self::term) } else { Ok(Vec::new()) }
    }
}
