// A head's weights as a small picture, as a heat map, and as lines between words.
// `view` has the `rows` and `columns` that label them, the `weights`, and what is `allowed`.

const FONT = { "font-family": "Helvetica, Arial, sans-serif", "font-size": 13, fill: "currentColor" };
const ruler = document.createElement("canvas").getContext("2d");
ruler.font = `bold 13px ${FONT["font-family"]}`;
const widest = (labels) => Math.ceil(Math.max(...labels.map((label) => ruler.measureText(label).width)));
const rowHeight = (count) => (count <= 12 ? 38 : count <= 20 ? 24 : 16);

// The root keeps small weights in sight at this size.
const thumbnail = (weights, allowed) =>
  pixels(weights.map((row, i) => row.map((weight, j) => (allowed[i][j] ? Math.sign(weight) * Math.abs(weight) ** 0.5 : null))));

// The colours are attributes, so that a saved file has them. On the page, the style sheet's win.
function heatMap({ rows, columns, weights, allowed }, title, captioned = false) {
  const size = rowHeight(Math.max(rows.length, columns.length));
  const [left, top] = [widest(rows) + 12, Math.ceil(0.87 * widest(columns)) + 22];
  const [right, bottom] = [left + size * columns.length, top + size * rows.length];
  const blue = { class: "positive", fill: "#1759b8" };

  function cell(weight, i, j) {
    const box = { x: left + size * j, y: top + size * i, width: size, height: size };
    if (!allowed[i][j]) return svg("rect", { ...box, fill: "url(#masked)" });
    const colour = weight < 0 ? { class: "negative", fill: "#b85400" } : blue;
    const tip = svg("title", {}, `${rows[i]} attends to ${columns[j]}: ${fixed(weight, 3)}`);
    const ink = Math.abs(weight) > 0.6 ? { class: "inverse", fill: "#fff" } : {};
    const place = { x: box.x + size / 2, y: box.y + size / 2 + 4, "text-anchor": "middle", "font-size": 11, "pointer-events": "none" };
    return [
      svg("rect", { ...box, ...colour, "fill-opacity": Math.abs(weight).toFixed(3) }, tip),
      size > 30 && Math.abs(weight) >= 0.005 ? svg("text", { ...place, ...ink }, fixed(weight)) : [],
    ];
  }
  const row = (label, i) =>
    svg(
      "g",
      { "data-row": i },
      svg("text", { x: left - 8, y: top + size * (i + 0.5) + 4, "text-anchor": "end" }, label),
      weights[i].map((weight, j) => cell(weight, i, j)),
    );
  const outline = { fill: "none", stroke: "#888", "stroke-width": 0.6 };
  const [width, height] = [Math.max(right + widest(columns.slice(-3)) / 2, left + 220, 420 * captioned), bottom + (captioned ? 76 : 34)];
  return svg(
    "svg",
    { width, height, viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title, ...FONT },
    svg("pattern", { id: "masked", width: 6, height: 6, patternUnits: "userSpaceOnUse" }, svg("path", { d: "M0 6L6 0", ...outline })),
    columns.map((label, j) => svg("text", { transform: `translate(${left + size * (j + 0.5) + 2} ${top - 7}) rotate(-60)` }, label)),
    rows.map(row),
    captioned ? [title, "Rows are queries, and columns keys."].map((line, at) => svg("text", { x: 4, y: bottom + 50 + 17 * at }, line)) : [],
    svg("rect", { x: left, y: top, width: right - left, height: bottom - top, ...outline }),
    svg("text", { x: left, y: bottom + 23, "font-size": 11 }, "Weight 0"),
    range(20).map((step) => svg("rect", { x: left + 52 + 4 * step, y: bottom + 14, width: 4, height: 10, ...blue, "fill-opacity": step / 19 })),
    svg("text", { x: left + 136, y: bottom + 23, "font-size": 11 }, "1"),
    allowed.flat().includes(false)
      ? [
          svg("rect", { x: left + 156, y: bottom + 13, width: 12, height: 12, ...outline, fill: "url(#masked)" }),
          svg("text", { x: left + 173, y: bottom + 23, "font-size": 11 }, "Masked"),
        ]
      : [],
  );
}

function lines({ rows, columns, weights, allowed }, at) {
  const count = Math.max(rows.length, columns.length);
  const [size, left] = [rowHeight(count), widest(rows) + 12];
  const right = left + 130;
  const y = (place, labels) => size * (place + 0.5 + (count - labels.length) / 2);
  const line = (weight, i, j) =>
    Math.abs(weight) < (i === at ? 0.005 : 0.05)
      ? []
      : svg("path", {
          d: `M${left} ${y(i, rows)}C${left + 50} ${y(i, rows)} ${right - 50} ${y(j, columns)} ${right} ${y(j, columns)}`,
          fill: "none",
          stroke: i === at ? "var(--blue)" : "var(--quiet)",
          "stroke-width": (i === at ? 7 : 3) * Math.abs(weight) ** 0.75,
          "stroke-opacity": i === at ? 1 : 0.3,
        });
  const masked = { "text-decoration": "line-through", fill: "var(--quiet)" };
  return svg(
    "svg",
    { width: right + widest(columns) + 12, height: size * count, role: "img", "aria-label": "The weights as lines", ...FONT },
    weights.map((row, i) => row.map((weight, j) => line(weight, i, j))),
    rows.map((label, i) =>
      svg("text", { x: left - 8, y: y(i, rows) + 4, "text-anchor": "end", "data-row": i, class: i === at && "chosen" }, label),
    ),
    columns.map((label, j) => svg("text", { x: right + 8, y: y(j, columns) + 4, ...(allowed[at][j] ? {} : masked) }, label)),
  );
}

function save(picture, name) {
  const file = new Blob([new XMLSerializer().serializeToString(picture)], { type: "image/svg+xml" });
  h("a", { href: URL.createObjectURL(file), download: `${name}.svg` }).click();
}
