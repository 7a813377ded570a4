// What all charts share: colours, labels, scales that fit the healthy runs, and the figure itself.

const COLOURS = ["#1f77d4", "#e8710a", "#119c5b", "#d6336c", "#8e5bd9", "#b8960c", "#11a5bd", "#a0522d", "#e377c2", "#7cb518"];
const DASHES = ["solid", "dash", "dot"];
const darkScheme = matchMedia("(prefers-color-scheme: dark)");
const figures = [];

report.rows.forEach((row, index) => (row.index = index));

// Plotly reads some HTML and %{templates} in a label. As entities, they stay text.
// A saved chart would read a typed "&amp;" as an entity once more, so a word joiner parts that.
const plain = (text) =>
  String(text).replace(/&(?=#?\w+;)/g, "&\u2060").replace(/[&<>%$]/g, (letter) => `&#${letter.charCodeAt(0)};`);
const cut = (text, most) => (text.length > most ? `${text.slice(0, most / 2 - 1)}…${text.slice(-most / 2)}` : text);
const rounded = (x) => String(Number.isInteger(x) ? x : Number(x.toPrecision(4)));
const spaced = (metric) => plain(cut(metric.replace(".", " "), 44));
const unique = (values) => [...new Set(values)];
const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const most = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const median = (values) => values.toSorted((a, b) => a - b)[Math.floor((values.length - 1) / 2)];
const inOrder = (a, b) =>
  typeof a === "number" && typeof b === "number" ? a - b : String(a).localeCompare(String(b), "en", { numeric: true });

// Of values of which lower is better, those above this are so far off that they would flatten the rest.
// The median stands for the healthy ones, unless that blew up too.
function limitOf(values) {
  const sorted = values.toSorted((a, b) => a - b);
  const usual = Math.min(median(sorted), sorted[0] + 4 * Math.abs(sorted[0]) || Infinity);
  const typical = sorted.findLast((x) => x <= usual);
  return typical + Math.max(10 * (typical - sorted[0]), 0.5 * Math.abs(typical)) || Infinity;
}

// An axis from low to high with a little air. Plotly takes a logarithmic one's range as exponents.
function axisOver(low, high, isLog) {
  const [from, to] = isLog ? [Math.log10(low), Math.log10(high)] : [low, high];
  const air = 0.06 * (to - from || Math.abs(to) || 1);
  return { type: isLog ? "log" : "linear", range: [from - air, to + air] };
}

function large(count) {
  const power = Math.min(7, Math.max(0, Math.floor(Math.log10(count.toPrecision(3)) / 3)));
  return `${Number((count / 1000 ** power).toPrecision(3))}${" kMGTPEZ"[power].trim()}`;
}

// A logarithmic axis with a few round ticks among these values. Plotly's own run into each other.
function logTicks(values) {
  const positive = values.filter((x) => x > 0);
  const [low, high] = [least(positive) / 1.1, most(positive) * 1.1];
  const among = (digits) =>
    Array.from({ length: 30 }, (_, power) => digits.map((x) => x * 10 ** (power - 3))).flat().filter((x) => low <= x && x <= high);
  const ticks = [[1, 1.5, 2, 3, 5, 7], [1, 2, 5], [1, 3]].map(among).find((x) => x.length <= 5) ?? among([1]);
  return { type: "log", ...(ticks.length > 1 && { tickvals: ticks, ticktext: ticks.map(large) }) };
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// A labelled control of a figure: a list of [value, text], or a checkbox.
function control(label, options, value) {
  const input = options
    ? element("select", {}, ...options.map(([value, text]) => new Option(text, value)))
    : element("input", { type: "checkbox" });
  if (value !== undefined) input.value = value;
  input.ariaLabel = label;
  return { input, label: element("label", {}, ...(options ? [label, input] : [input, label])) };
}

// Adds a chart to a section. `describe(values, width)` gives its {name, traces, layout} from its controls.
function addFigure(section, controls, describe, { followsChoice = false } = {}) {
  const chart = element("div", { className: "chart" });
  const save = (format) =>
    element("button", {
      type: "button",
      textContent: `Save as ${format.toUpperCase()}`,
      onclick: () => {
        const size = { width: chart.clientWidth, height: chart.clientHeight, scale: format === "png" ? 2 : 1 };
        Plotly.downloadImage(chart, { format, filename: figure.ariaLabel.replace(/[^\w.-]+/g, "_"), ...size });
      },
    });
  const inputs = Object.entries(controls);
  const bar = element("div", { className: "controls" }, ...inputs.map(([, x]) => x.label), save("svg"), save("png"));
  const figure = element("figure", {}, bar, chart);
  document.querySelector(`#${section} .charts`).append(figure);
  document.getElementById(section).hidden = false;

  function draw() {
    const values = inputs.map(([key, { input }]) => [key, input.type === "checkbox" ? input.checked : input.value]);
    const { name, traces, layout } = describe(Object.fromEntries(values), chart.clientWidth);
    figure.ariaLabel = name;
    const legend = traces.filter((trace) => trace.name && trace.showlegend !== false);
    const longest = most(legend.map((trace) => trace.name.replace(/&#\d+;/g, "x").length));
    const perLine = Math.max(1, Math.floor((chart.clientWidth - 70) / (60 + 7 * longest)));
    const themed = withTheme(layout, chart.clientWidth, Math.ceil(legend.length / perLine));
    Plotly.react(chart, traces, { ...themed, showlegend: legend.length > 0 }, { displayModeBar: false });
  }
  bar.onchange = draw;
  figures.push({ draw, followsChoice });
}

// The legend lies below the plot and is part of the chart, so that a saved one has it.
function withTheme(layout, width, legendLines) {
  const [ink, paper] = darkScheme.matches ? ["#e8e8e8", "#121212"] : ["#202020", "#ffffff"];
  const axis = { gridcolor: "#8883", linecolor: "#888", zeroline: false, automargin: true, exponentformat: "SI" };
  axis.ticklabeloverflow = "allow"; // Or a long label at the edge would be left out.
  const plotHeight = layout.height ?? 260;
  return {
    ...layout,
    width,
    height: plotHeight + 70 + 19 * legendLines + (legendLines ? 15 : 0),
    margin: { l: 60, r: 15, t: 10, b: 60 + 19 * legendLines + (legendLines ? 15 : 0), ...layout.margin },
    paper_bgcolor: paper,
    plot_bgcolor: paper,
    font: { color: ink, family: "system-ui, sans-serif", size: 12 },
    xaxis: { ...axis, ...layout.xaxis },
    yaxis: { ...axis, ...layout.yaxis },
    legend: { orientation: "h", yref: "container", y: 0, yanchor: "bottom", x: 0, maxheight: 1, tracegroupgap: 0 },
    hovermode: "closest",
    hoverlabel: { bgcolor: paper, font: { color: ink } },
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // A finger must still scroll the page.
  };
}

function drawAll() {
  for (const figure of figures) figure.draw();
}

let drawnWidth = innerWidth;
darkScheme.onchange = drawAll;
addEventListener("resize", () => drawnWidth !== (drawnWidth = innerWidth) && drawAll());
