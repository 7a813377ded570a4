// Small pieces of page. Children are nodes or plain text, never markup.

const data = JSON.parse(document.getElementById("data").textContent);
const $ = (id) => document.getElementById(id);
const range = (count) => Array.from({ length: count }, (_, index) => index);

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false && value !== undefined) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity));
  return element;
}
const h = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const put = (id, ...children) => $(id).replaceChildren(...children.flat(Infinity));

const fixed = (value, digits = 2) =>
  value === -Infinity ? "−∞" : value.toFixed(digits).replace(/^-(?=[0.]*$)/, "").replace("-", "−");
const symbol = (letter, ...places) =>
  h("i", {}, letter, h("sub", {}, places.map((at) => at + 1).join(Math.max(...places) > 8 ? "," : "")));

// Gives a sign to each character that has no shape, some of which an SVG file may not even hold.
const visible = (text) =>
  text
    .replace(/[\0-\x1f]/g, (each) => ({ "\n": "↵", "\t": "⇥" })[each] ?? String.fromCharCode(0x2400 + each.charCodeAt(0)))
    .replace(/[\ufffe\uffff\u202a-\u202e\u2066-\u2069]/g, "�");
const wordOf = (token) => visible(token).trim().replace(/^[\p{Cf}\ufe0f]+(?=$| )/u, "◌") || "␣";
const word = (token, dir) => h("bdi", { dir }, wordOf(token));

// Centres an element in the box that scrolls it, unless it is `margin` clear of the edges already.
// `scrollIntoView` would move the whole page too.
function reveal(element, box, margin = 0) {
  const [inner, outer] = [element, box].map((each) => each.getBoundingClientRect());
  const shift = (start, end, clear) =>
    inner[start] >= outer[start] + clear && inner[end] <= outer[end] - clear ? 0 : (inner[start] + inner[end] - outer[start] - outer[end]) / 2;
  box.scrollBy(shift("left", "right", 0), shift("top", "bottom", margin));
}

function radio(group, value, checked, label, attributes = {}) {
  return h("label", {}, h("input", { type: "radio", name: group, value, checked, ...attributes }), label);
}
const chosen = (group) => document.querySelector(`[name="${group}"]:checked`).value;
const choose = (group, value) => (document.querySelector(`[name="${group}"][value="${value}"]`).checked = true);

// Each row is its cells, or an object with `cells` and a `kind`. The first cell heads the row.
function table(id, head, rows, foot) {
  const line = (row) => {
    const [first, ...rest] = row.cells ?? row;
    return h("tr", { class: row.kind }, h("th", { scope: "row" }, first), rest.map((cell) => h("td", {}, cell)));
  };
  const top = h("thead", {}, h("tr", {}, head.map((cell) => h("th", { scope: "col" }, cell))));
  put(id, top, h("tbody", {}, rows.map(line)), foot ? h("tfoot", {}, line(foot)) : []);
}

const meter = (share, text) => [text, h("span", { class: "meter", style: `--share: ${100 * share}%` })];

// A pixel for each value from −1 to 1, and a grey one for each null.
function pixels(rows) {
  const canvas = h("canvas", { width: rows[0].length, height: rows.length, "aria-hidden": "true" });
  const image = new ImageData(canvas.width, canvas.height);
  rows.flat().forEach((value, at) => {
    const colour = value > 0 ? [48, 120, 225] : [225, 115, 20];
    image.data.set(value === null ? [128, 128, 128, 56] : [...colour, 255 * Math.abs(value)], 4 * at);
  });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

// A short vector as its numbers, and a long one as a strip with its first few.
function vector(values) {
  const numbers = (some) => some.map((value) => fixed(value)).join(", ");
  if (values.length <= 4) return h("span", {}, `(${numbers(values)})`);
  const size = 2 * Math.sqrt(dot(values, values) / values.length) || 1;
  const strip = pixels([values.map((value) => value / size)]);
  return h("span", { class: "vector" }, strip, h("small", {}, `${numbers(values.slice(0, 4))}, …`));
}

// The nested lists of an array that Python packed, or of its part at some leading indices.
function unpack(packed, ...indices) {
  packed.values ??= new Float32Array(Uint8Array.from(atob(packed.float32), (byte) => byte.charCodeAt(0)).buffer);
  const part = (start, [count, ...rest], [index, ...further]) => {
    if (count === undefined) return packed.values[start];
    const stride = rest.reduce((product, size) => product * size, 1);
    const at = (place) => part(start + place * stride, rest, further);
    return index === undefined ? range(count).map(at) : at(index);
  };
  return part(0, packed.shape, indices);
}
