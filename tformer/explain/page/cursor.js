// The heat map on the page: labels that stay in view, and the cell that a tap or an arrow key chooses.

function showMap(view) {
  const { columns, rows, cells, legend } = heatMap(view);
  put("columns", columns);
  put("rows", rows);
  put("cells", cells, h("div", { id: "cursor" }));
  put("legend", legend);
  $("map").ariaLabel = `${view.title}. The arrow keys choose a cell.`;
}

function showCell({ attention, followed, other, weights, allowed }, row, column) {
  const { x, y, width, height } = $("cells").querySelector(`[data-row="${row}"] [data-column="${column}"]`).getBBox();
  $("cursor").style.cssText = `left: ${x}px; top: ${y}px; width: ${width}px; height: ${height}px`;
  for (const [id, at] of Object.entries({ rows: row, columns: column })) {
    $(id).querySelectorAll("text").forEach((label, place) => label.classList.toggle("chosen", place === at));
  }
  const [verb, value] = allowed[row][column] ? ["attends", fixed(weights[row][column], 3)] : ["may not attend", "masked"];
  const named = (words, at) => [h("q", {}, word(words[at])), h("span", { class: "quiet" }, ` (${at + 1})`)];
  put("cell", attention.cross ? "The step that writes " : "", named(followed, row), ` ${verb} to `, named(other.words, column), ": ", h("b", {}, value));
}

// The cell that a key leads to, or undefined for a key that does not move the cursor.
function cellAfter(key, { rows, columns }, row, column) {
  const steps = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1], Home: [0, -Infinity], End: [0, Infinity] };
  const within = (at, labels) => Math.max(0, Math.min(at, labels.length - 1));
  return steps[key] && [within(row + steps[key][0], rows), within(column + steps[key][1], columns)];
}

function scrollPageToCursor() {
  $("cursor").style.scrollMarginTop = `${$("columns").offsetHeight}px`;
  $("cursor").scrollIntoView({ block: "nearest", inline: "nearest" });
}

// The columns' labels lie outside the box that scrolls sideways, or they could not stick to the page, below the bar.
$("cells").addEventListener("scroll", () => ($("columns").scrollLeft = $("cells").scrollLeft));
new ResizeObserver(() => document.documentElement.style.setProperty("--bar", `${$("bar").offsetHeight}px`)).observe($("bar"));
