//! Columns of figures and then a name, fitted to a terminal.

use console::{measure_text_width as width_of, truncate_str};

use super::squeeze::squeeze;
use super::{Style, printable};

/// Figures make way for names up to this long.
const ROOM_FOR_NAMES: usize = 48;
const GAP: usize = 2;

/// ANSI codes.
pub(super) type Ink = &'static str;
pub(super) const PLAIN: Ink = "";
pub(super) const BOLD: Ink = "1";
pub(super) const DIM: Ink = "2";
pub(super) const RED: Ink = "31";
pub(super) const GREEN: Ink = "32";

pub(super) struct Column {
    title: String,
    /// In a narrow terminal the highest goes first, and 0 never does.
    luxury: usize,
    cells: Vec<String>,
}

#[derive(Default)]
pub(super) struct Line {
    pub name: String,
    pub ink: Ink,
    /// Lines to show under the name.
    pub details: Vec<String>,
}

pub(super) struct Table {
    title: &'static str,
    lines: Vec<Line>,
    columns: Vec<Column>,
}

impl Table {
    /// `title` heads the names.
    pub(super) fn new(title: &'static str, lines: Vec<Line>) -> Self {
        Self { title, lines, columns: Vec::new() }
    }

    /// Adds a column with a cell for each line, unless all are blank.
    pub(super) fn column(
        &mut self,
        title: &str,
        luxury: usize,
        cells: impl Iterator<Item = Option<String>>,
    ) {
        let cells: Vec<_> = cells.map(Option::unwrap_or_default).collect();
        if cells.iter().any(|cell| !cell.is_empty()) {
            self.columns.push(Column { title: title.into(), luxury, cells });
        }
    }

    pub(super) fn draw(mut self, style: &Style) -> String {
        let mut names: Vec<_> = self.lines.iter().map(|line| printable(&line.name)).collect();
        let width = style.width.unwrap_or(usize::MAX);
        let wanted = names.iter().map(|name| width_of(name)).max().unwrap_or(0).min(ROOM_FOR_NAMES);
        while self.margin() + wanted > width {
            let columns = self.columns.iter().enumerate().filter(|(_, column)| column.luxury > 0);
            let Some((last, _)) = columns.max_by_key(|(_, column)| column.luxury) else { break };
            self.columns.remove(last);
        }
        let (margin, room) = (self.margin(), width.saturating_sub(self.margin()));
        names = squeeze(&names, room);

        let widths: Vec<_> = self.columns.iter().map(Column::width).collect();
        let figures = |cell: &dyn Fn(&Column) -> &str| -> String {
            let cells = self.columns.iter().zip(&widths);
            cells.map(|(column, width)| format!("{:>width$}{:GAP$}", cell(column), "")).collect()
        };
        let mut text = paint(style, BOLD, &(figures(&|column| &column.title) + self.title));
        for (row, (line, name)) in self.lines.iter().zip(names).enumerate() {
            text += &paint(style, line.ink, &(figures(&|column| &column.cells[row]) + &name));
            for detail in &line.details {
                let detail = printable(detail);
                let indent = width.saturating_sub(width_of(&detail)).clamp(GAP, margin + GAP);
                text += &sentence(style, DIM, &format!("{:indent$}{detail}", ""));
            }
        }
        text
    }

    fn margin(&self) -> usize {
        self.columns.iter().map(|column| column.width() + GAP).sum()
    }
}

impl Column {
    fn width(&self) -> usize {
        self.cells.iter().chain([&self.title]).map(|cell| cell.chars().count()).max().unwrap_or(0)
    }
}

/// A line that can do without its end.
pub(super) fn sentence(style: &Style, ink: Ink, line: &str) -> String {
    paint(
        style,
        ink,
        &truncate_str(&printable(line), style.width.unwrap_or(usize::MAX).max(1), "…"),
    )
}

fn paint(style: &Style, ink: Ink, line: &str) -> String {
    if style.color && ink != PLAIN {
        format!("\x1b[{ink}m{line}\x1b[0m\n")
    } else {
        format!("{line}\n")
    }
}
