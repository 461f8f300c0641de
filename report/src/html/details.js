// All that is known of the chosen kernel.
{
  const MOST_SIZES = 8;
  const work = ({ flops, bytes }) => scaled(flops, "FLOP") + (bytes == null ? "" : `, ${scaled(bytes, "B")}`);

  function sizeFact(size) {
    const rate = size.flops_per_s == null ? "" : `, at ${scaled(size.flops_per_s, "FLOP/s")}`;
    return [`${size.count} ${size.count === 1 ? "launch" : "launches"}`, `${size.shapes}: ${work(size)} each${rate}`];
  }

  function boundBy({ flops, bytes }) {
    const { flops_per_s, bytes_per_s } = data.roofline;
    return flops / flops_per_s > bytes / bytes_per_s ? "arithmetic" : "memory";
  }

  function sourceItem({ index, op, name, location }) {
    const line = location?.split("/").pop() ?? "";
    const where = element("span", { className: "node", title: location ?? "" }, ` ${name} ${line}`);
    return element("li", { className: "name" }, `#${index} ${op}`, where);
  }

  function command(title, text) {
    const pre = element("pre", { className: "command" }, text);
    const onclick = () => {
      getSelection().selectAllChildren(pre);
      navigator.clipboard?.writeText(text).catch(() => {});
    };
    return [element("h3", {}, title, element("button", { onclick }, "copy")), pre];
  }

  views.push(() => {
    const kernel = state.chosen;
    const { median_us, min_us, max_us, flops, roofline_share, sources, task, ncu } = kernel;
    const facts = terms([
      ["layer", kernel.layer && kernel.layer + (kernel.layer_is_guessed ? " (placed by its order)" : "")],
      ["operator", kernel.operator],
      ["time", `${duration(kernel.total_us)} in all, ${percent(kernel.share)}`],
      ["a launch", median_us != null && `${duration(median_us)} median, from ${duration(min_us)} to ${duration(max_us)}`],
      [data.runs ? "work in a run" : "work", flops != null && work(kernel)],
      ["roofline", roofline_share != null && `${percent(roofline_share, 0)} of the limit on ${boundBy(kernel)}`],
      ...(kernel.sizes?.slice(0, MOST_SIZES).map(sizeFact) ?? [["shapes", kernel.shapes]]),
      ["other sizes", kernel.sizes?.length > MOST_SIZES && `${kernel.sizes.length - MOST_SIZES} more`],
      ["schedule", kernel.schedule],
    ]);
    const nodes = sources ? [element("h3", {}, "Source nodes"), element("ul", {}, ...sources.map(sourceItem))] : [];
    const program = task ? [element("h3", {}, "In the compute language"), element("pre", {}, task)] : [];
    $("details").replaceChildren(
      element("h2", { className: "name" }, swatch(kernel.family), kernel.symbol),
      element("div", {}, element("dl", {}, ...facts.flat()), ...nodes),
      element("div", {}, ...program, ...(ncu ? command("Profile it in Nsight Compute", ncu) : [])),
    );
  });
}
