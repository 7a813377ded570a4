// The table: sorting, filtering, and choosing rows. The charts show what it shows.

const ROWS_AT_ONCE = 100;
const body = document.querySelector("tbody");
const headers = [...document.querySelectorAll("th[scope]")];
const clearButton = document.getElementById("clear");
const shownRows = () => report.rows.filter((row) => !row.line.hidden);
const chosenRows = () => shownRows().filter((row) => row.line.ariaSelected === "true");

// The chosen rows take the first styles, so that no two of them look alike.
function assignStyles() {
  const chosen = report.rows.filter((row) => row.line.ariaSelected === "true");
  for (const row of report.rows) {
    const place = chosen.length ? chosen.indexOf(row) : row.index;
    row.colour = COLOURS[place % COLOURS.length] ?? "#888";
    row.dash = DASHES[Math.floor(place / COLOURS.length) % DASHES.length] ?? "solid";
    const style = { solid: "solid", dash: "dashed", dot: "dotted" }[row.dash];
    Object.assign(row.line.querySelector(".key").style, { color: row.colour, borderTopStyle: style });
  }
  clearButton.hidden = !chosen.length;
}

// A long table is slow to lay out, so it gets more of its rows as it is scrolled.
let [ordered, listed] = [report.rows, ROWS_AT_ONCE];
const listRows = () => body.replaceChildren(...ordered.map((row) => row.line).filter((line) => !line.hidden).slice(0, listed));
document.querySelector(".scrolls").onscroll = ({ target }) => {
  if (target.scrollTop + 2 * target.clientHeight < target.scrollHeight || listed >= report.rows.length) return;
  const lines = ordered.map((row) => row.line).filter((line) => !line.hidden);
  body.append(...lines.slice(listed, (listed += ROWS_AT_ONCE)));
};

function choiceChanged() {
  assignStyles();
  for (const figure of figures) if (figure.followsChoice) figure.draw();
}

for (const row of report.rows) {
  const line = (row.line = body.rows[row.index]);
  line.onclick = () => {
    if (String(getSelection())) return; // A name is being copied.
    line.ariaSelected = String(line.ariaSelected !== "true");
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
const RELATIONS = { "=": [0], "<": [-1], ">": [1], "<=": [-1, 0], ">=": [0, 1] };

// A number as the table writes it, such as −1.5 or 250G.
function numberIn(text) {
  const [, digits, suffix] = text.replace("−", "-").match(/^(.*?)([kmgtp]?)$/);
  return Number(digits || NaN) * 1000 ** (suffix ? 1 + "kmgtp".indexOf(suffix) : 0);
}

// A test for rows. `name=value` and `name<number` go by the column of that header, or of one that ends so.
function testOf(term) {
  const [, name, relation, value] = term.match(/^([\w./]+)([<>]=?|=)"?(.*?)"?$/) ?? [];
  const names = headers.map((header) => spelt(header.textContent));
  const endsAlike = (text) => `.${text}`.endsWith(`.${spelt(name)}`) || spelt(name).endsWith(`.${text}`);
  const column = !name ? -1 : names.includes(spelt(name)) ? names.indexOf(spelt(name)) : names.findIndex(endsAlike);
  if (column < 0) {
    const texts = (row) => [...row.line.cells].map((cell) => cell.textContent).concat(row.runs.map((run) => run.name));
    return (row) => texts(row).some((text) => spelt(text).includes(spelt(term)));
  }
  return ({ index, line }) => {
    const key = report.keys[column][index];
    if (relation === "=" && [String(key), line.cells[column + 1].textContent].some((x) => x.toLowerCase() === value)) return true;
    return typeof key === "number" && RELATIONS[relation].includes(Math.sign(key - numberIn(value)));
  };
}

let filtering;
document.getElementById("filter").oninput = ({ target }) => {
  const typed = target.value.toLowerCase().replace(/\s*([=<>])\s*/g, "$1");
  const terms = typed.replace(/\b(valid|test|train|latest) (?=\w)/g, "$1.").split(/,?\s+|,(?=[\w.]+[=<>])/);
  const tests = terms.filter(Boolean).map(testOf);
  for (const row of report.rows) row.line.hidden = !tests.every((test) => test(row));
  document.getElementById("count").value = tests.length ? `${shownRows().length} of ${report.rows.length} rows` : "";
  listRows();
  clearTimeout(filtering);
  filtering = setTimeout(drawAll, 200); // Not after every key.
};
