// The table: sorting, filtering, and choosing rows. The charts show what it shows.

const ROWS_AT_ONCE = 100;
const MOST_IN_COLOUR = 20; // With more rows than that, the best ten and the baseline stand out.
const [body, filter, clearButton] = ["tbody", "#filter", "#clear"].map((selector) => document.querySelector(selector));
const headers = [...document.querySelectorAll("th[scope]")];
const shownRows = () => report.rows.filter((row) => !row.line.hidden);
const isChosen = (row) => row.line.ariaSelected === "true";
const chosenRows = () => shownRows().filter(isChosen);
const mustShow = (row) => row.isBaseline || isChosen(row);

function rowsInColour() {
  const [chosen, shown] = [chosenRows(), shownRows()];
  if (chosen.length) return chosen;
  return shown.length <= MOST_IN_COLOUR ? shown : shown.filter((row, at) => at < 10 || row.isBaseline);
}

// The rows in colour take the first styles, so that no two of them look alike.
function assignStyles() {
  const inColour = rowsInColour();
  for (const row of report.rows) {
    const place = inColour.indexOf(row);
    row.colour = COLOURS[place % COLOURS.length] ?? "#888";
    row.dash = DASHES[Math.floor(place / COLOURS.length) % DASHES.length] ?? "solid";
    const style = { solid: "solid", dash: "dashed", dot: "dotted" }[row.dash];
    Object.assign(row.line.querySelector(".key").style, { color: row.colour, borderTopStyle: style });
  }
  clearButton.hidden = !report.rows.some(isChosen);
}

// A long table is slow to lay out, so it gets more of its rows as it is scrolled.
let [ordered, listed] = [report.rows, ROWS_AT_ONCE];
function listRows() {
  const rows = ordered.filter((row) => !row.line.hidden).slice(0, listed);
  rows.forEach((row, at) => row.line.classList.toggle("divides", at > 0 && row.group !== rows[at - 1].group));
  body.replaceChildren(...rows.map((row) => row.line));
}
document.querySelector(".scrolls").onscroll = ({ target }) => {
  if (target.scrollTop + 2 * target.clientHeight > target.scrollHeight && listed < report.rows.length) listRows((listed += ROWS_AT_ONCE));
};
onbeforeprint = () => listRows((listed = Infinity));

function choiceChanged() {
  assignStyles();
  for (const figure of figures) if (figure.followsChoice) figure.draw();
}

for (const row of report.rows) {
  const line = (row.line = body.rows[row.index]);
  line.onclick = () => {
    if (String(getSelection())) return; // A name is being copied.
    line.ariaSelected = String(!isChosen(row));
    choiceChanged();
  };
  line.onkeydown = (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    line.click();
  };
}

assignStyles();
listRows();

clearButton.onclick = () => {
  for (const row of report.rows) row.line.ariaSelected = "false";
  choiceChanged();
};

// Empty cells stay last in both directions.
headers.forEach((header, column) => {
  header.onclick = () => {
    const way = header.ariaSort === "ascending" ? -1 : 1;
    for (const other of headers) other.ariaSort = null;
    header.ariaSort = way > 0 ? "ascending" : "descending";
    const keys = report.keys[column];
    const order = ({ index: a }, { index: b }) =>
      (keys[a] === null) - (keys[b] === null) || (keys[a] === null ? 0 : way * inOrder(keys[a], keys[b]));
    ordered = report.rows.toSorted(order);
    listRows();
  };
});

const spelt = (text) => text.toLowerCase().replace(/ [↑↓]$/, "").replace(/[ _]/g, ".");
const RELATIONS = { "=": [0], "==": [0], "<": [-1], ">": [1], "<=": [-1, 0], ">=": [0, 1] };

// A number as the table writes it, such as −1.5 or 250G.
function numberIn(text) {
  const [, digits, suffix] = text.replace("−", "-").match(/^(.*?)([kmgtp]?)$/);
  return Number(digits || NaN) * 1000 ** (suffix ? 1 + "kmgtp".indexOf(suffix) : 0);
}

// A test for rows. `name=value` and `name<number` go by the column of that header, or of one that ends so.
function testOf(term) {
  const [, name, not, relation, value] = term.match(/^([\w./]+)(!(?==))?([<>=]=?)"?(.*?)"?$/) ?? [];
  const names = headers.map((header) => spelt(header.textContent));
  const endsAlike = (text) => `.${text}`.endsWith(`.${spelt(name)}`) || spelt(name).endsWith(`.${text}`);
  const column = !name ? -1 : names.includes(spelt(name)) ? names.indexOf(spelt(name)) : names.findIndex(endsAlike);
  if (column < 0) {
    const texts = (row) => [...row.line.cells].map((cell) => cell.textContent).concat(row.runs.map((run) => run.name));
    return { hint: name && `. No column is named ${name}`, passes: (row) => texts(row).some((text) => spelt(text).includes(spelt(term))) };
  }
  function holds({ index, line }) {
    const key = report.keys[column][index];
    if (relation[0] === "=" && [String(key), ...line.cells[column + 1].textContent.split(" ± ", 1)].some((x) => x.toLowerCase() === value)) return true;
    return typeof key === "number" && RELATIONS[relation].includes(Math.sign(key - numberIn(value)));
  }
  return { passes: (row) => holds(row) === !not };
}

let filtering;
filter.oninput = () => {
  const typed = filter.value.toLowerCase().replace(/\s*(!=|[=<>])\s*/g, "$1");
  const terms = typed.replace(/\b(valid|test|train|latest) (?=\w)/g, "$1.").split(/,?\s+|,(?=[\w.]+[!=<>])/);
  const tests = terms.filter(Boolean).map(testOf);
  for (const row of report.rows) row.line.hidden = !tests.every(({ passes }) => passes(row));
  const hint = shownRows().length ? "" : (tests.find(({ hint }) => hint)?.hint ?? "");
  document.getElementById("count").value = tests.length ? `${shownRows().length} of ${report.rows.length} rows${hint}` : "";
  assignStyles();
  listRows();
  clearTimeout(filtering);
  filtering = setTimeout(drawAll, 200); // Not after every key.
};
// After Back or a reload, a browser restores the controls in a task of its own, and tells no script.
onpageshow = () => performance.getEntriesByType("navigation")[0]?.type !== "navigate" && setTimeout(filter.oninput);
