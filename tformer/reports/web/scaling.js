// Loss against FLOPs with its frontier, each budget's best size, and the power law through those.

const logAxis = (text, values) => ({ title: { text }, ...logTicks(values) });
const aboutPoint = (point) =>
  `${plain(cut(report.rows[point.row].label, 70))}<br>${large(point.parameters)} parameters, ${large(point.tokens)} tokens: ${rounded(point.loss)}`;

function dots(points, x, y, properties) {
  const all = (key) => points.map((point) => point[key]);
  return { x: all(x), y: all(y), mode: "markers", hoverinfo: "text", ...properties };
}

function lossAxis() {
  const losses = [...report.scaling.points, ...report.scaling.budgets].map((each) => each.loss);
  return { title: { text: spaced(report.scaling.metric) }, ...axisOver(least(losses), highestLoss(), false) };
}

// No loss of the cheapest budget is taken to be far off just for that.
function highestLoss() {
  const { points, budgets } = report.scaling;
  const limit = limitOf(points.map((point) => point.loss));
  return most([...points.filter((x) => x.loss <= limit), ...budgets.flatMap((x) => x.points)].map((x) => x.loss));
}

function describeFrontier() {
  const { points, frontier } = report.scaling;
  const sizes = points.map((point) => Math.log10(point.parameters));
  const ends = [least(sizes), most(sizes)];
  const colorbar = { title: { text: "parameters", side: "right" }, thickness: 10, tickvals: ends, ticktext: ends.map((x) => large(10 ** x)) };
  const top = highestLoss();
  const symbol = points.map((point) => (point.loss > top ? "triangle-up" : "circle"));
  const traces = [
    dots(frontier, "flops", "loss", { name: "frontier", mode: "lines", line: { color: "#888" }, hoverinfo: "skip" }),
    dots(points, "flops", "loss", {
      ...{ showlegend: false, text: points.map(aboutPoint), y: points.map((x) => Math.min(x.loss, top)) },
      marker: { symbol, color: sizes, colorscale: SHADES.map((shade, at) => [at / 4, shade]), size: 8, colorbar },
    }),
  ];
  return { name: "loss against FLOPs", traces, layout: { xaxis: logAxis("FLOPs", traces[1].x), yaxis: lossAxis() } };
}

function bestSizes(x, y) {
  const { budgets } = report.scaling;
  const text = (budget) => `${large(budget.parameters)} parameters at ${large(budget.flops)} FLOPs`;
  return [false, true].flatMap((isAtEdge) => {
    const some = budgets.filter((budget) => Boolean(budget.edge) === isAtEdge);
    const marker = { symbol: isAtEdge ? "star-open" : "star", size: 12, color: inkAndPaper()[0] };
    const name = isAtEdge ? "best, at the edge" : "best size";
    return some.length ? [dots(some, x, y, { name, marker, text: some.map(text) })] : [];
  });
}

function describeProfiles() {
  const traces = report.scaling.budgets.flatMap(({ flops, points, parabola }, at) => {
    const color = COLOURS[at % COLOURS.length];
    const [from, to] = [points[0], points.at(-1)].map((point) => Math.log(point.parameters));
    const sizes = Array.from({ length: parabola.length ? 30 : 0 }, (_, step) => from + (step / 29) * (to - from));
    const fit = sizes.map((x) => ({ parameters: Math.exp(x), loss: parabola.reduce((sum, factor) => sum * x + factor, 0) }));
    return [
      dots(fit, "parameters", "loss", { mode: "lines", line: { color, width: 1.3 }, showlegend: false, hoverinfo: "skip" }),
      dots(points, "parameters", "loss", { name: `${large(flops)} FLOPs`, marker: { color, size: 7 }, text: points.map(aboutPoint) }),
    ];
  });
  const layout = { xaxis: logAxis("parameters", traces.flatMap((trace) => trace.x)), yaxis: lossAxis() };
  return { name: "IsoFLOP profiles", traces: [...traces, ...bestSizes("parameters", "loss")], layout };
}

function describeLaw() {
  const { budgets, law } = report.scaling;
  const line = budgets.map(({ flops }) => ({ flops, parameters: law.coefficient * flops ** law.exponent }));
  const interval = law.low === null ? "" : ` (${law.low.toFixed(2)} to ${law.high.toFixed(2)})`;
  const name = `exponent ${law.exponent.toFixed(2)}${interval}`;
  const traces = [dots(line, "flops", "parameters", { name, mode: "lines", line: { color: COLOURS[0] }, hoverinfo: "skip" })];
  const layout = { xaxis: logAxis("FLOPs", traces[0].x), yaxis: logAxis("parameters", traces[0].y) };
  return { name: "best size against FLOPs", traces: [...traces, ...bestSizes("flops", "parameters")], layout };
}

if (report.scaling) addFigure("scaling", {}, describeFrontier);
if (report.scaling?.budgets.length) addFigure("scaling", {}, describeProfiles);
if (report.scaling?.law) addFigure("scaling", {}, describeLaw);
