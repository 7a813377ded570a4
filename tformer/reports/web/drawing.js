// What all charts share: colours, labels, scales that fit the healthy runs, and the figure itself.

const COLOURS = ["#1f77d4", "#e8710a", "#119c5b", "#d6336c", "#8e5bd9", "#b8960c", "#11a5bd", "#a0522d", "#e377c2", "#7cb518"];
const DASHES = ["solid", "dash", "dot"];
const darkScheme = matchMedia("(prefers-color-scheme: dark)");
const figures = [];
const PAPER_WIDTH = 420; // A saved chart of this width has letters of 7 points in one of a paper's two columns.
let isForPaper = false;
const inkAndPaper = () => (darkScheme.matches && !isForPaper ? ["#e8e8e8", "#121212"] : ["#202020", "#ffffff"]);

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

// Of values of which lower is better, those above this have blown up. None of `kept` has.
// The median stands for the healthy ones, unless that blew up too.
function limitOf(values, kept = []) {
  const best = least(values);
  const typical = most(values.filter((x) => x <= Math.min(median(values), best + 4 * Math.abs(best) || Infinity)));
  return most([typical + Math.max(10 * (typical - best), 3 * Math.abs(typical)) || Infinity, ...kept]);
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

// Adds a chart to a section. `describe(values, width)` gives its {name, traces, layout} from its controls, or nothing.
function addFigure(section, controls, describe, { followsChoice = false } = {}) {
  const [chart, inputs] = [element("div", { className: "chart" }), Object.entries(controls)];
  function described(width, forPaper) {
    isForPaper = forPaper;
    const values = inputs.map(([key, { input }]) => [key, input.type === "checkbox" ? input.checked : input.value]);
    const { name = figure.ariaLabel, traces = [], layout = {} } = describe(Object.fromEntries(values), width) ?? {};
    figure.ariaLabel = name;
    return { data: traces, layout: withTheme(layout, width, traces), config: { displayModeBar: false } };
  }
  function save(format) {
    const { data, layout } = described(PAPER_WIDTH, true);
    const size = { width: layout.width, height: layout.height, scale: format === "png" ? 3 : 1 };
    Plotly.downloadImage({ data, layout }, { format, filename: figure.ariaLabel.replace(/[^\w.-]+/g, "_"), ...size });
  }
  const button = (format) => element("button", { textContent: `Save as ${format.toUpperCase()}`, onclick: () => save(format) });
  const draw = () => Plotly.react(chart, described(chart.clientWidth, false));
  const bar = element("div", { className: "controls", onchange: draw }, ...inputs.map(([, x]) => x.label), button("svg"), button("png"));
  const figure = element("figure", {}, bar, chart);
  document.querySelector(`#${section} .charts`).append(figure);
  document.getElementById(section).hidden = false;
  figures.push({ draw, followsChoice });
}

// The legend lies below the plot and is part of the chart, so that a saved one has it.
function withTheme({ legendTitle, ...layout }, width, traces) {
  const [ink, paper] = inkAndPaper();
  const named = traces.filter((trace) => trace.name && trace.showlegend !== false);
  const longest = most(named.map((trace) => trace.name.replace(/&#\d+;/g, "x").length));
  const lines = Math.ceil(named.length / Math.max(1, Math.floor((width - 70) / (60 + 7 * longest))));
  const below = 50 + (lines && 15 + 19 * (lines + Boolean(legendTitle)));
  const axis = { gridcolor: "#8883", linecolor: "#888", zeroline: false, automargin: true, ticklabeloverflow: "allow" };
  return {
    ...{ ...layout, width, height: (layout.height ?? 260) + 10 + below, margin: { l: 60, r: 15, t: 10, b: below, ...layout.margin } },
    ...{ paper_bgcolor: paper, plot_bgcolor: paper, font: { color: ink, family: "Helvetica, Arial, sans-serif", size: 13 } },
    xaxis: { ...axis, exponentformat: "SI", ...layout.xaxis, title: { ...layout.xaxis?.title, standoff: 6 } },
    yaxis: { ...axis, exponentformat: "power", ...layout.yaxis },
    showlegend: lines > 0,
    legend: { orientation: "h", yref: "container", y: 0, yanchor: "bottom", x: 0, maxheight: 1, title: { text: legendTitle, side: "top" } },
    ...{ hovermode: "closest", hoverlabel: { bgcolor: paper, font: { color: ink } } },
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // A finger must still scroll the page.
  };
}

// Names rows by the fields in which they differ. Where that takes too much room, the fields' names go in a title.
function legendFor(rows, fields, width) {
  const differing = fields.filter(({ name }) => unique(rows.map((row) => row.texts[name])).length > 1);
  const ways = [true, false].map((isNamed) => (row) => differing.map(({ name, short }) => `${isNamed ? `${short}=` : ""}${row.texts[name]}`).join(", "));
  const room = Math.floor(width / 18) * 2;
  const way = differing.length ? ways.find((label) => rows.every((row) => label(row).length <= room)) : undefined;
  const legendTitle = way === ways[1] ? plain(cut(differing.map(({ short }) => short).join(", "), room + 8)) : undefined;
  return { legendTitle, labelOf: (row) => plain(way?.(row) ?? cut(row.label, room)) };
}

function drawAll() {
  for (const figure of figures) figure.draw();
}

let drawnWidth = innerWidth;
darkScheme.onchange = drawAll;
addEventListener("resize", () => drawnWidth !== (drawnWidth = innerWidth) && drawAll());
