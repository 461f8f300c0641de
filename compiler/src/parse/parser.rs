//! Parses definitions and statements, by recursive descent.
//!
//! A statement starts on a new line and runs for as long as it makes sense, so it needs no
//! terminator. The words that open one are ordinary names wherever no name follows them, which
//! lets the language gain statements without taking a name from any program.

use super::diagnostic::{Checked, Mistake};
use super::lexer::{Token, TokenKind, tokens};
use super::source::Span;
use super::syntax::{
    Constant, DTYPES, Definition, GraphStatement, Input, Name, Node, Program, Scan, Scatter,
    TaskStatement, Term, UPDATES, dtype_named,
};

/// Of brackets, operators and layers. It bounds the recursion of everything that walks the tree.
const MAX_NESTING: usize = 64;

const RESERVED: [&str; 8] = ["if", "then", "else", "and", "or", "not", "true", "false"];

pub(super) struct Parser<'s> {
    tokens: Vec<Token<'s>>,
    position: usize,
    nesting: usize,
}

pub(super) fn parse(text: &str) -> Checked<Program<'_>> {
    let mut parser = Parser { tokens: tokens(text)?, position: 0, nesting: 0 };
    let mut program = Program::default();
    while parser.peek().kind != TokenKind::End {
        if parser.eat("let") {
            program.constants.push(parser.constant()?);
        } else if parser.eat("task") {
            program.tasks.push(parser.definition(Parser::task_statement)?);
        } else if parser.eat("graph") {
            let graph = parser.definition(Parser::graph_statement)?;
            if let Some(first) = &program.graph {
                let mistake = graph.name.span.mistake("a program has only one graph");
                return Err(mistake.see(first.name.span, "the first is here"));
            }
            program.graph = Some(graph);
        } else {
            let mistake = parser.expected("`task`, `graph` or `let`");
            return Err(match parser.peek() {
                Token { kind: TokenKind::Word, text, .. } => {
                    mistake.suggest(text, ["task", "graph", "let"])
                }
                _ => mistake,
            });
        }
    }
    Ok(program)
}

impl<'s> Parser<'s> {
    fn constant(&mut self) -> Checked<Constant<'s>> {
        let name = self.name()?;
        if self.at("[") {
            let mistake = self.expected("`=`");
            return Err(mistake.help("`let` names a number; a node needs no `let`"));
        }
        self.expect("=")?;
        Ok(Constant { name, value: self.term()? })
    }

    fn definition<S>(
        &mut self,
        statement: fn(&mut Self) -> Checked<S>,
    ) -> Checked<Definition<'s, S>> {
        let name = self.name()?;
        let inputs = self.list(["(", ")"], Self::input)?;
        self.expect("->").map_err(|mistake| mistake.help("name the outputs, as in `-> out`"))?;
        Ok(Definition {
            name,
            inputs,
            outputs: self.series(Self::name)?,
            body: self.block(statement)?,
        })
    }

    fn input(&mut self) -> Checked<Input<'s>> {
        let name = self.name()?;
        let example = format!("give it a type, as in `{}: f32[rows, columns]`", name.text);
        self.expect(":").map_err(|mistake| mistake.help(example))?;
        let Name { text, span } = self.name()?;
        let dtype = dtype_named(text).ok_or_else(|| {
            let all = DTYPES.map(|dtype| dtype.to_string()).join(", ");
            span.mistake(format!("`{text}` is not a type")).help(format!("the types are {all}"))
        })?;
        Ok(Input { name, dtype, sizes: self.subscript()? })
    }

    fn block<S>(&mut self, statement: fn(&mut Self) -> Checked<S>) -> Checked<Vec<S>> {
        let open = self.expect("{")?;
        let mut body = Vec::new();
        while !self.eat("}") {
            if self.peek().kind == TokenKind::End || self.opens("task") || self.opens("graph") {
                return Err(self.expected("`}`").see(open, "this is never closed"));
            }
            if !body.is_empty() && !self.peek().starts_line {
                return Err(self.expected("an operator or a new line"));
            }
            body.push(self.nested(statement)?);
        }
        Ok(body)
    }

    fn task_statement(&mut self) -> Checked<TaskStatement<'s>> {
        if self.eat_opening("let") {
            return self.constant().map(TaskStatement::Let);
        }
        if self.eat_opening("scan") {
            return self.scan().map(TaskStatement::Scan);
        }
        if self.eat_opening("scatter") {
            return self.scatter().map(TaskStatement::Scatter);
        }
        self.node().map(TaskStatement::Node)
    }

    fn node(&mut self) -> Checked<Node<'s>> {
        let (name, axes) = (self.name()?, Self::axes(self.subscript()?)?);
        if self.at("+=") || self.at("*=") {
            let help = "a node is given once; write `= sum[k](…)`, or start with `scatter`";
            return Err(self.expected("`=`").help(help));
        }
        self.assignment(name, &["let", "scan", "scatter"])?;
        Ok(Node { name, axes, value: self.term()? })
    }

    fn scan(&mut self) -> Checked<Scan<'s>> {
        let state = self.node()?;
        let help = "give the state before the first step, as in `from 0.0`";
        self.expect("from").map_err(|mistake| mistake.help(help))?;
        let initial = self.term()?;
        let has_locals = self.peek_second().text == "{" && self.eat("where");
        let locals = if has_locals { self.block(Self::node)? } else { Vec::new() };
        Ok(Scan { state, initial, locals })
    }

    fn scatter(&mut self) -> Checked<Scatter<'s>> {
        let (name, target) = (self.name()?, self.subscript()?);
        let is_spelled = self.at_name() && self.peek_second().text == "=";
        let sign = format!("{}{}", self.peek().text, if is_spelled { "=" } else { "" });
        let Some((_, combine)) = UPDATES.into_iter().find(|update| update.0 == sign) else {
            return Err(self.expected("`=`, `+=`, `*=`, `max=` or `min=`"));
        };
        self.position += 1 + usize::from(is_spelled);
        let update = self.term()?;
        let axes = Self::axes(if self.eat("for") { self.series(Self::term)? } else { Vec::new() })?;
        let help = "end with the updates' axes and the tensor to update: `for i, j from base`";
        self.expect("from").map_err(|mistake| mistake.help(help))?;
        Ok(Scatter { name, target, combine, update, axes, base: self.name()? })
    }

    /// Takes the `=` after `first`. If a name comes instead, `first` was meant as one of `openers`.
    fn assignment(&mut self, first: Name, openers: &[&str]) -> Checked<Span> {
        if self.at_name() && self.tokens[self.position - 1].span == first.span {
            let mistake = first.span.mistake(format!("`{first}` does not start a statement here"));
            return Err(mistake.suggest(first.text, openers.iter().filter(|&&o| o != first.text)));
        }
        self.expect("=")
    }

    fn graph_statement(&mut self) -> Checked<GraphStatement<'s>> {
        if self.eat_opening("let") {
            return self.constant().map(GraphStatement::Let);
        }
        if self.eat_opening("layer") {
            return Ok(GraphStatement::Layer(self.path()?, self.block(Self::graph_statement)?));
        }
        let names = self.series(Self::name)?;
        if self.at("[") {
            let mistake = self.expected("`=`");
            return Err(mistake.help("a graph works on whole tensors; write elements in a task"));
        }
        self.assignment(names[0], &["let", "layer"])?;
        Ok(GraphStatement::Assign(names, self.term()?))
    }

    fn path(&mut self) -> Checked<String> {
        let mut steps = Vec::new();
        while steps.is_empty() || self.eat(".") {
            if !matches!(self.peek().kind, TokenKind::Word | TokenKind::Number) {
                return Err(self.expected("a layer's name, such as `blocks.0.up`"));
            }
            steps.push(self.advance().text);
        }
        Ok(steps.join("."))
    }

    /// One item or more, with commas between.
    fn series<T>(&mut self, item: fn(&mut Self) -> Checked<T>) -> Checked<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.eat(",") {
            items.push(item(self)?);
        }
        Ok(items)
    }

    /// `[terms]`, which a scalar may leave out.
    fn subscript(&mut self) -> Checked<Vec<Term<'s>>> {
        if self.at("[") { self.list(["[", "]"], Self::term) } else { Ok(Vec::new()) }
    }

    pub fn name(&mut self) -> Checked<Name<'s>> {
        if !self.at_name() {
            return Err(self.expected("a name"));
        }
        let Token { text, span, .. } = self.advance();
        Ok(Name { text, span })
    }

    /// Items between brackets, with a comma after each but perhaps the last.
    pub fn list<T>(
        &mut self,
        [open, close]: [&str; 2],
        mut item: impl FnMut(&mut Self) -> Checked<T>,
    ) -> Checked<Vec<T>> {
        let open = self.expect(open)?;
        let mut items = Vec::new();
        while !self.eat(close) {
            items.push(item(self)?);
            if !self.at(close) && !self.eat(",") {
                return Err(self.expected(&format!("`,` or `{close}`")).see(open, "opened here"));
            }
        }
        Ok(items)
    }

    pub fn nested<T>(&mut self, inner: impl FnOnce(&mut Self) -> Checked<T>) -> Checked<T> {
        if self.nesting == MAX_NESTING {
            let message = format!("this is nested past the limit of {MAX_NESTING} levels");
            return Err(self.peek().span.mistake(message).help("give an inner part a name"));
        }
        self.nesting += 1;
        let result = inner(self);
        self.nesting -= 1;
        result
    }

    pub fn peek(&self) -> Token<'s> {
        self.tokens[self.position]
    }

    pub fn peek_second(&self) -> Token<'s> {
        self.tokens[(self.position + 1).min(self.tokens.len() - 1)]
    }

    pub fn advance(&mut self) -> Token<'s> {
        let token = self.peek();
        self.position += usize::from(token.kind != TokenKind::End);
        token
    }

    /// From `first` to the last token that was taken.
    pub fn since(&self, first: Span) -> Span {
        first.to(self.tokens[self.position - 1].span)
    }

    pub fn at(&self, text: &str) -> bool {
        self.peek().text == text
    }

    pub fn at_name(&self) -> bool {
        self.peek().kind == TokenKind::Word && !RESERVED.contains(&self.peek().text)
    }

    pub fn eat(&mut self, text: &str) -> bool {
        let found = self.at(text);
        self.position += usize::from(found);
        found
    }

    /// Whether `word` is next, and opens a statement rather than naming something.
    fn opens(&self, word: &str) -> bool {
        self.at(word) && matches!(self.peek_second().kind, TokenKind::Word | TokenKind::Number)
    }

    fn eat_opening(&mut self, word: &str) -> bool {
        self.opens(word) && self.eat(word)
    }

    pub fn expect(&mut self, text: &str) -> Checked<Span> {
        if self.at(text) {
            Ok(self.advance().span)
        } else {
            Err(self.expected(&format!("`{text}`")))
        }
    }

    pub fn expected(&self, wanted: &str) -> Mistake {
        let Token { kind, text, span, .. } = self.peek();
        if kind == TokenKind::End {
            return span.mistake(format!("expected {wanted}, but the file ends"));
        }
        let mistake = span.mistake(format!("expected {wanted}, found `{text}`"));
        match text {
            "//" => mistake.help("a comment starts with `#`"),
            "." => mistake.help("a fraction starts with a digit, as in `0.5`"),
            "if" => mistake.help("a choice is written `(if condition then a else b)`"),
            _ => mistake,
        }
    }
}
