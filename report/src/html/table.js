// The kernels, sorted by any column. Rows are made as they are scrolled to.
{
  const BATCH = 200;
  const micros = (us) => us.toFixed(us < 100 ? 2 : 1);
  const columns = [
    { title: "kernel", value: (kernel) => kernel.symbol },
    { title: "#", value: (kernel) => kernel.order + 1, text: String, hint: "launch order" },
    { title: data.runs ? "µs/run" : "total µs", value: (kernel) => perRun(kernel.total_us), text: micros },
    { title: "share", value: (kernel) => kernel.share, text: percent, full: kernels[0].share },
    ...data.ranks.map((rank, index) => ({ title: `rank ${rank}`, value: (kernel) => kernel.rank_us[index], text: micros })),
    { title: data.isSampled ? "samples" : "count", value: (kernel) => kernel.count, text: String },
    { title: "FLOP/s", value: (kernel) => kernel.flops_per_s, text: scaled },
    { title: "B/s", value: (kernel) => kernel.bytes_per_s, text: scaled },
    { title: "roofline", value: (kernel) => kernel.roofline_share, text: (share) => percent(share, 0), full: 1 },
  ].filter((column) => kernels.some((kernel) => column.value(kernel) != null));

  const body = $("kernels").tBodies[0];
  const collator = new Intl.Collator("en", { numeric: true });
  let [order, sorted] = [{ column: columns[2], sign: -1 }, []];

  function nameCell({ symbol, layer, family }) {
    const at = layer === null ? -1 : symbol.indexOf("_compute_");
    const parts = at < 0 ? [symbol] : [symbol.slice(0, at), element("span", { className: "node" }, symbol.slice(at))];
    return element("td", { className: "name" }, element("div", {}, swatch(family), ...parts));
  }

  function figureCell(kernel, { value, text, full }) {
    const figure = value(kernel);
    if (figure == null) return element("td");
    const meter = full ? { className: "meter", style: `--share: ${(100 * figure) / full}%` } : {};
    return element("td", meter, text(figure));
  }

  function addRows(count) {
    for (const kernel of sorted.slice(body.rows.length, body.rows.length + count)) {
      const choose = () => update({ chosen: kernel });
      const events = { onclick: choose, onkeydown: (event) => event.key === "Enter" && choose() };
      const cells = columns.slice(1).map((column) => figureCell(kernel, column));
      const className = kernel === state.chosen ? "chosen" : "";
      body.append(element("tr", { tabIndex: 0, className, ...events }, nameCell(kernel), ...cells));
    }
  }

  function fill() {
    const { column: { value, text }, sign } = order;
    const compare = text ? (a, b) => (a ?? -1) - (b ?? -1) : collator.compare;
    sorted = [...state.shown].sort((a, b) => sign * compare(value(a), value(b)));
    const heading = (column) => {
      const isFirstAscending = columns.indexOf(column) < 2;
      const onclick = () => {
        order = { column, sign: column === order.column ? -order.sign : isFirstAscending ? 1 : -1 };
        fill();
      };
      const ariaSort = column === order.column ? (sign > 0 ? "ascending" : "descending") : null;
      return element("th", { ariaSort, title: column.hint ?? "" }, element("button", { onclick }, column.title));
    };
    $("kernels").tHead.replaceChildren(element("tr", {}, ...columns.map(heading)));
    body.replaceChildren();
    addRows(BATCH);
    const time = sum(sorted, (kernel) => kernel.total_us);
    $("matches").textContent = `${sorted.length} of ${kernels.length}: ${duration(perRun(time))}, ${percent(time / totalTime)}`;
  }

  function markChosen() {
    const [index, frame] = [sorted.indexOf(state.chosen), $("rows")];
    addRows(Math.max(0, index + 1 - body.rows.length));
    [...body.rows].forEach((row, at) => row.classList.toggle("chosen", at === index));
    const top = body.rows[index]?.offsetTop - frame.scrollTop;
    if (top < 20 || top > frame.clientHeight - 20) frame.scrollTop += top - frame.clientHeight / 2;
  }

  $("rows").onscroll = ({ target }) => target.scrollTop + 2 * target.clientHeight > target.scrollHeight && addRows(BATCH);
  $("search").oninput = () => update({ search: $("search").value });
  views.push((change) => ("chosen" in change ? markChosen() : fill()));
}
