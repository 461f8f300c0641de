// Each kernel's rate against its FLOPs for each byte, under the machine's two limits.
{
  const [WIDTH, HEIGHT, LEFT, BOTTOM, EDGE] = [404, 280, 42, 32, 10];
  const points = kernels.filter((kernel) => kernel.flops_per_s > 0 && kernel.bytes > 0);
  const intensity = (kernel) => kernel.flops / kernel.bytes;
  const roof = data.roofline;

  function shape(tag, attributes, ...children) {
    const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
    Object.entries(attributes).forEach(([name, value]) => node.setAttribute(name, value));
    node.append(...children);
    return node;
  }

  /** A logarithmic axis that holds `values`, from pixel `start` to `end`. */
  function axis(values, start, end) {
    const logs = values.map(Math.log10);
    const low = logs.reduce((a, b) => Math.min(a, b)) - 0.55;
    const high = logs.reduce((a, b) => Math.max(a, b)) + 0.45;
    const ticks = Array.from({ length: Math.floor(high) - Math.floor(low) }, (_, step) => 10 ** (Math.floor(low) + 1 + step));
    const at = (value) => start + ((Math.log10(value) - low) / (high - low)) * (end - start);
    return { ticks, at, least: 10 ** low, most: 10 ** high };
  }

  function plot() {
    const ridge = roof && roof.flops_per_s / roof.bytes_per_s;
    const x = axis([...points.map(intensity), ...(roof ? [ridge] : [])], LEFT, WIDTH - EDGE);
    const y = axis([...points.map((kernel) => kernel.flops_per_s), ...(roof ? [roof.flops_per_s] : [])], HEIGHT - BOTTOM, EDGE);
    const label = (text, x, y, anchor) => shape("text", { x, y, "text-anchor": anchor }, text);
    const svg = shape("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": "Roofline plot" });
    for (const tick of x.ticks) {
      svg.append(shape("line", { x1: x.at(tick), x2: x.at(tick), y1: EDGE, y2: HEIGHT - BOTTOM }));
      svg.append(label(scaled(tick), x.at(tick), HEIGHT - BOTTOM + 13, "middle"));
    }
    for (const tick of y.ticks) {
      svg.append(shape("line", { x1: LEFT, x2: WIDTH - EDGE, y1: y.at(tick), y2: y.at(tick) }));
      svg.append(label(scaled(tick), LEFT - 5, y.at(tick) + 4, "end"));
    }
    svg.append(label("FLOP/s against FLOPs for each byte; area is time", (LEFT + WIDTH) / 2, HEIGHT - 3, "middle"));
    if (roof) {
      const corners = [Math.max(x.least, y.least / roof.bytes_per_s), ridge, x.most];
      const limit = (at) => Math.min(roof.flops_per_s, at * roof.bytes_per_s);
      svg.append(shape("polyline", { points: corners.map((at) => `${x.at(at)},${y.at(limit(at))}`).join(" ") }));
    }
    const others = points.filter((kernel) => kernel !== state.chosen);
    for (const kernel of points.includes(state.chosen) ? [...others, state.chosen] : others) {
      const dot = shape("circle", {
        cx: x.at(intensity(kernel)),
        cy: y.at(kernel.flops_per_s),
        r: Math.max(2.5, 8 * Math.sqrt(kernel.total_us / points[0].total_us)),
        fill: `var(--${kernel.family})`,
        class: kernel === state.chosen ? "chosen" : state.shown.has(kernel) ? "" : "faded",
      });
      dot.onclick = () => update({ chosen: kernel });
      svg.append(withTip(dot, kernel.symbol, `${scaled(kernel.flops_per_s, "FLOP/s")}, ${scaled(kernel.bytes_per_s, "B/s")}`));
    }
    return svg;
  }

  const hasWork = kernels.some((kernel) => kernel.flops != null);
  const missing = hasWork && !data.runs ? "Samples give no rate unless the runs are counted; record with kernym profile."
    : "This needs the FLOPs and bytes of kernym's kernels, which --model gives.";
  $("limits").textContent = roof ? `${scaled(roof.flops_per_s, "FLOP/s")}, ${scaled(roof.bytes_per_s, "B/s")}, ${roof.origin}`
    : points.length ? "--peak draws the machine's limits" : "";
  views.push(() => $("roofline").replaceChildren(points.length ? plot() : element("p", { className: "hint" }, missing)));
}
