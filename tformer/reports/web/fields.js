// The metric against the varied fields: one at a time, two as a heat map, and more as parallel coordinates.

const MOST_CELLS = 12; // Along a side of the heat map. More numbers than that are put in ranges.
const MOST_COORDINATES = 8;
const SHADES = ["#1565c0", "#58a6df", "#9fb8b0", "#f0a24a", "#d9480f"]; // From the best to the worst.
const sign = report.isLowerBetter ? 1 : -1;
for (const row of report.rows) if (row.hasFailed) row.mean = sign * Infinity;
const meanText = (row) => (row.hasFailed ? "failed" : rounded(row.mean));
const shortName = (name) => plain(cut(report.fields.find((field) => field.name === name).short, 30));
const aboutRow = (row) => `${plain(cut(row.label, 70))}<br>${spaced(report.metric)} ${meanText(row)}`;

// The rows of the first group that is shown, best first, and those that failed.
function scoredRows() {
  const scored = shownRows().filter((row) => row.mean !== null && !row.hasFailed);
  const failed = shownRows().filter((row) => row.hasFailed && scored.length);
  return [...scored.filter((row) => row.group === scored[0].group), ...failed];
}

// The best and the worst mean that a scale should show, and a row's mean kept within them.
function meanScale(rows) {
  const costs = rows.filter((row) => !row.hasFailed).map((row) => sign * row.mean);
  const limit = limitOf(costs, rows.filter((row) => mustShow(row) && !row.hasFailed).map((row) => sign * row.mean));
  const [best, worst] = [sign * least(costs), sign * most(costs.filter((cost) => cost <= limit))];
  const isOff = (row) => row.hasFailed || sign * row.mean > limit;
  return { best, worst, isOff, within: (row) => (isOff(row) ? worst : row.mean) };
}

// Numbers stand on a scale, logarithmic if they crowd at the low end, and other values side by side.
function fieldScale(rows, field) {
  const values = unique(rows.map((row) => row.values[field])).sort(inOrder);
  const isNumber = values.every((value) => typeof value === "number");
  const isLog = isNumber && values[0] > 0 && values.at(-1) >= 8 * values[0] && median(values) < 0.35 * values.at(-1);
  const place = (value) => (isLog ? Math.log10(value) : isNumber ? value : values.indexOf(value));
  const span = place(values.at(-1)) - place(values[0]);
  const ticks = []; // As many of the values as have room for a label.
  for (const value of values) {
    if (!ticks.length || place(value) - place(ticks.at(-1)) >= span / 14) ticks.push(value);
  }
  return { values, isNumber, place, span, ticks };
}

const tickText = (value, room = 18) => plain(typeof value === "number" ? rounded(value) : cut(value, room));

function describeEffect(rows, { field }, width) {
  const { values, isNumber, place, ticks } = fieldScale(rows, field);
  const { best, worst, isOff } = meanScale(rows);
  const lane = (row) => rows.filter((each) => isOff(each) && each.values[field] === row.values[field]).indexOf(row) % 5;
  const edge = (row) => worst + (0.15 + 0.09 * lane(row)) * (worst - best || sign * Math.abs(worst));
  const trace = (members, name, colour, mode) => ({
    name,
    mode,
    showlegend: Boolean(name),
    x: members.map((row) => place(row.values[field])),
    y: members.map((row) => (isOff(row) ? edge(row) : row.mean)),
    error_y: { array: members.map((row) => (isOff(row) ? null : row.error)), thickness: 1, width: 3, color: colour },
    text: members.map(aboutRow),
    hoverinfo: "text",
    line: { color: colour, width: 1.5 },
    marker: {
      color: colour,
      size: members.map((row) => (isOff(row) ? 12 : 7)),
      symbol: members.map((row) => (row.hasFailed ? "x" : isOff(row) ? `triangle-${sign > 0 ? "up" : "down"}` : "circle")),
    },
  });
  const others = report.fields.filter(({ name }) => name !== field);
  const onScale = Map.groupBy(rows.filter((row) => !isOff(row)), (row) => JSON.stringify(others.map(({ name }) => row.values[name])));
  const isGrid = onScale.size < 0.8 * rows.length; // In a random search, rows are alike only by chance.
  const series = [...onScale.values()].filter((members) => isGrid && members.length > 1).slice(0, 6);
  const rest = rows.filter((row) => !series.some((members) => members.includes(row)));
  const { labelOf, legendTitle } = legendFor(series.flat(), others, width);
  const traces = series.map((members, at) => {
    const ordered = members.toSorted((a, b) => inOrder(a.values[field], b.values[field]));
    return trace(ordered, series.length > 1 ? labelOf(members[0]) : "", COLOURS[at], "lines+markers");
  });
  if (rest.length) traces.unshift(trace(rest, "", series.length ? "#888" : COLOURS[0], "markers"));
  const ends = rows.flatMap((row) => (isOff(row) ? [edge(row)] : [row.mean - row.error, row.mean + row.error]));
  const isLog = least(ends) > 0 && most(ends) > 20 * least(ends);
  const annotations = rows.filter(isOff).slice(0, 3).map((row) => ({
    ...{ x: place(row.values[field]), y: isLog ? Math.log10(edge(row)) : edge(row), text: meanText(row) },
    ...{ showarrow: false, xanchor: "right", xshift: -8 },
  }));
  const xaxis = { title: { text: plain(cut(field, 50)) }, tickvals: ticks.map(place), ticktext: ticks.map((x) => tickText(x)) };
  if (!isNumber) xaxis.range = [-0.5, values.length - 0.5];
  const yaxis = { title: { text: spaced(report.metric) }, ...axisOver(least(ends), most(ends), isLog) };
  return { name: field, traces, layout: { xaxis, yaxis, annotations, legendTitle } };
}

// The cells along one side of the heat map, and the cell of a row.
function cellsOf(rows, field) {
  const { values, isNumber } = fieldScale(rows, field);
  const size = isNumber && values.length > MOST_CELLS ? Math.ceil(values.length / 6) : 1;
  const labels = values.filter((_, at) => at % size === 0).map((first, cell) => {
    const last = values[Math.min(values.length, (cell + 1) * size) - 1];
    return last === first ? tickText(first) : `${tickText(first)}–${tickText(last)}`;
  });
  const axis = { title: { text: plain(cut(field, 40)) }, tickvals: [...labels.keys()], ticktext: labels, showgrid: false };
  return { labels, axis, of: (row) => Math.floor(values.indexOf(row.values[field]) / size) };
}

function describeHeatMap(rows, { across, up }) {
  const [x, y] = [cellsOf(rows, across), cellsOf(rows, up)];
  const { best, worst, isOff, within } = meanScale(rows);
  const cells = y.labels.map(() => x.labels.map(() => null));
  for (const row of rows) cells[y.of(row)][x.of(row)] ??= row;
  const of = (write) => cells.map((line) => line.map((row) => row && write(row)));
  const trace = {
    type: "heatmap",
    ...{ z: of(within), zmin: Math.min(best, worst), zmax: Math.max(best, worst), xgap: 2, ygap: 2 },
    ...{ text: of((row) => meanText(row) + (isOff(row) && !row.hasFailed ? (sign > 0 ? " ▲" : " ▼") : "")).map((line) => line.map((text) => text ?? "")), texttemplate: "%{text}" },
    ...{ hovertext: of(aboutRow), hoverinfo: "text", hoverongaps: false },
    colorscale: SHADES.map((shade, at) => [at / (SHADES.length - 1), shade]),
    reversescale: sign < 0,
    colorbar: { title: { text: `best ${spaced(report.metric)}`, side: "right" }, thickness: 12 },
  };
  return { name: `${across} by ${up}`, traces: [trace], layout: { xaxis: x.axis, yaxis: y.axis } };
}

// Drawn as lines, because Plotly's own kind needs WebGL and is saved as a picture.
function describeCoordinates(rows, _, width) {
  const { best, worst, within } = meanScale(rows);
  const fields = report.fields.slice(0, Math.min(MOST_COORDINATES, Math.floor(width / 90) - 1));
  const axes = fields.map(({ name }) => {
    const { values, place, span, ticks } = fieldScale(rows, name);
    const height = (value) => (span ? (place(value) - place(values[0])) / span : 0.5);
    return { title: shortName(name), of: (row) => height(row.values[name]), ticks: ticks.map((x) => [height(x), tickText(x, 10)]) };
  });
  const [low, high] = [Math.min(best, worst), Math.max(best, worst)];
  const ticks = [0, 0.5, 1].map((share) => [share, rounded(low + share * (high - low))]);
  axes.push({ title: spaced(report.metric), of: (row) => (within(row) - low) / (high - low || 1), ticks });
  const size = Math.ceil(rows.length / SHADES.length);
  const traces = SHADES.map((colour, at) => [colour, rows.slice(at * size, (at + 1) * size)])
    .filter(([, members]) => members.length)
    .map(([colour, members]) => ({
      name: unique([members[0], members.at(-1)].map(meanText)).join(" to "),
      x: members.flatMap(() => [...axes.keys(), null]),
      y: members.flatMap((row) => [...axes.map((axis) => axis.of(row)), null]),
      text: members.flatMap((row) => Array(axes.length + 1).fill(aboutRow(row))),
      ...{ mode: "lines", hoverinfo: "text", line: { color: colour, width: 1.3 }, opacity: rows.length > 60 ? 0.5 : 0.9 },
    }))
    .reverse(); // The best are drawn last.
  const bgcolor = `${inkAndPaper()[1]}cc`;
  const annotations = axes.flatMap((axis, x) => axis.ticks.map(([y, text]) => ({ x, y, text, bgcolor, showarrow: false })));
  const xaxis = { tickvals: [...axes.keys()], ticktext: axes.map((axis) => axis.title), range: [-0.4, axes.length - 0.6], gridcolor: "#888" };
  const layout = { xaxis, yaxis: { visible: false, range: [-0.06, 1.06] }, annotations, margin: { l: 10 } };
  return { name: "parallel coordinates", traces, layout };
}

if (scoredRows().length > 1 && report.fields.length) {
  const options = report.fields.map(({ name, share }) => [name, share === null ? name : `${name} (${Math.round(100 * share)}%)`]);
  const ofScored = (describe) => (...given) => (scoredRows().length ? describe(scoredRows(), ...given) : undefined);
  for (const { name } of report.fields.slice(0, 2)) {
    addFigure("fields", { field: control("Field", options, name) }, ofScored(describeEffect), { followsChoice: true });
  }
  if (report.fields.length > 1) {
    // The second is the first that varies on its own: a field that follows the other fills only a diagonal.
    const [first, ...others] = report.fields;
    const count = (...fields) => unique(report.rows.map((row) => fields.map(({ name }) => row.values[name]).join())).length;
    const second = others.find((field) => count(first, field) > Math.max(count(first), count(field))) ?? others[0];
    const controls = { across: control("Across", options, first.name), up: control("Up", options, second.name) };
    addFigure("fields", controls, ofScored(describeHeatMap));
  }
  if (report.fields.length > 2) addFigure("fields", {}, ofScored(describeCoordinates));
}
