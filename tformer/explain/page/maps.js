// A head's weights as a small picture, as a heat map, and as lines between words.
// `view` is what `current` returns: the `rows` and `columns` that label them, the `weights`, and what is `allowed`.

const FONT = { "font-family": "Helvetica, Arial, sans-serif", "font-size": 13, fill: "currentColor" };
const ruler = document.createElement("canvas").getContext("2d");
ruler.font = `bold 13px ${FONT["font-family"]}`;
const widest = (labels) => Math.ceil(Math.max(...labels.map((label) => ruler.measureText(label).width)));
const isolated = (label) => `\u2068${label}\u2069`; // Its direction does not affect the text around it.
const rowHeight = (count) => (count <= 12 ? 38 : count <= 20 ? 24 : 16);

// The root keeps small weights in sight at this size.
const thumbnail = (weights, allowed) =>
  pixels(weights.map((row, i) => row.map((weight, j) => (allowed[i][j] ? Math.sign(weight) * Math.abs(weight) ** 0.5 : null))));

// The heat map in four pictures, so that the page can scroll the cells and hold the labels.
// The colours are attributes, so that a saved file has them. On the page, the style sheet's win.
function heatMap({ rows, columns, weights, allowed }) {
  const size = rowHeight(Math.max(rows.length, columns.length));
  const [width, height] = [size * columns.length, size * rows.length];
  const [left, top] = [widest(rows) + 12, Math.ceil(0.87 * widest(columns)) + 22];
  const overhang = Math.ceil(Math.max(1, ...columns.map((label, j) => widest([label]) / 2 + 8 - size * (columns.length - j - 0.5))));
  // Among many words most weights are small, so the full colour then stands for what one in twenty reaches.
  const sizes = weights.flatMap((row, i) => row.filter((_, j) => allowed[i][j]).map(Math.abs)).sort((a, b) => b - a);
  const full = columns.length > 20 ? Math.max(0.01, +sizes[Math.floor(sizes.length / 20)].toFixed(2)) : 1;
  const blue = { class: "positive", fill: "#1759b8" };
  const outline = { fill: "none", stroke: "#888", "stroke-width": 0.6 };

  function cell(weight, i, j) {
    const box = { x: size * j, y: size * i, width: size, height: size, "data-column": j };
    if (!allowed[i][j]) return svg("rect", { ...box, fill: "url(#masked)" });
    const colour = weight < 0 ? { class: "negative", fill: "#b85400" } : blue;
    const tip = svg("title", {}, `${isolated(rows[i])} attends to ${isolated(columns[j])}: ${fixed(weight, 3)}`);
    const ink = Math.abs(weight) > 0.6 ? { class: "inverse", fill: "#fff" } : {};
    const place = { x: box.x + size / 2, y: box.y + size / 2 + 4, "text-anchor": "middle", "font-size": 11, "pointer-events": "none" };
    return [
      svg("rect", { ...box, ...colour, "fill-opacity": Math.min(1, Math.abs(weight) / full).toFixed(3) }, tip),
      size > 30 && Math.abs(weight) >= 0.005 ? svg("text", { ...place, ...ink }, fixed(weight)) : [],
    ];
  }
  const rowLabel = (label, i) => svg("text", { x: left - 8, y: size * (i + 0.5) + 4, "text-anchor": "end", "data-row": i }, label);
  const columnLabel = (label, j) =>
    svg("text", { transform: `translate(${size * (j + 0.5) + 4} ${top - 7}) rotate(-60)`, "data-column": j }, label);
  // Where the page has too little room for the labels, it cuts them at the end far from the cells.
  const picture = (width, height, ...children) =>
    svg("svg", { width, height, viewBox: `0 0 ${width} ${height}`, preserveAspectRatio: "xMaxYMax slice", ...FONT }, children);
  return {
    columns: picture(width + overhang, top, columns.map(columnLabel)),
    rows: picture(left, height, rows.map(rowLabel)),
    cells: picture(
      width + overhang,
      height,
      svg("pattern", { id: "masked", width: 6, height: 6, patternUnits: "userSpaceOnUse" }, svg("path", { d: "M0 6L6 0", ...outline })),
      weights.map((row, i) => svg("g", { "data-row": i }, row.map((weight, j) => cell(weight, i, j)))),
      svg("rect", { x: 0.3, y: 0.3, width: width - 0.6, height: height - 0.6, ...outline }),
    ),
    legend: picture(
      245,
      34,
      svg("text", { x: 0, y: 23, "font-size": 11 }, "Weight 0"),
      range(20).map((step) => svg("rect", { x: 52 + 4 * step, y: 14, width: 4, height: 10, ...blue, "fill-opacity": step / 19 })),
      svg("text", { x: 136, y: 23, "font-size": 11 }, full < 1 ? `≥ ${full}` : "1"),
      allowed.flat().includes(false)
        ? [
            svg("rect", { x: 181, y: 13, width: 12, height: 12, ...outline, fill: "url(#masked)" }),
            svg("text", { x: 198, y: 23, "font-size": 11 }, "Masked"),
          ]
        : [],
    ),
  };
}

// The heat map as one picture with a caption, for a file.
function figure(view) {
  const { columns, rows, cells, legend } = heatMap(view);
  const numbered = [...view.own.words, ...view.other.words].some((token) => NUMBERED.test(token));
  const caption = [view.title, "Rows are queries, and columns keys.", ...(numbered ? [`${NUMBERED_NOTE}.`] : [])];
  const extent = (part) => ["width", "height"].map((name) => +part.getAttribute(name));
  const [[left], [, top], [across, down], [legendWidth, legendHeight]] = [rows, columns, cells, legend].map(extent);
  const foot = top + down + legendHeight;
  const [width, height] = [Math.max(left + across, left + legendWidth, widest(caption)) + 8, foot + 17 * caption.length + 8];
  const moved = (part, x, y) => svg("g", { transform: `translate(${x} ${y})` }, [...part.children]);
  return svg(
    "svg",
    { width, height, viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": view.title, ...FONT, color: "#000" },
    svg("path", { d: `M0 0H${width}V${height}H0`, fill: "#fff" }),
    [moved(columns, left, 0), moved(rows, 0, top), moved(cells, left, top), moved(legend, left, top + down)],
    caption.map((line, at) => svg("text", { x: 4, y: foot + 16 + 17 * at }, line)),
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
