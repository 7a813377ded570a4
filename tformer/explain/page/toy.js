// Three word vectors and three matrices, all of which the reader can edit.

const LIMIT = 1e6; // Far above it, products grow too long to print, and then overflow.

// A decimal comma counts as a point, unless it may set off thousands, as in 1,500.
const numberIn = (text) => (/^\W?[1-9]\d{0,2},\d{3}$/.test(text) ? NaN : Number(text.replace("−", "-").replace(",", ".") || NaN));

// While a field is refused, its last usable number holds, and a message in the element `notice` says so.
function cell(numbers, place, label, notice) {
  const input = h("input", { class: "entry", name: label, value: numbers[place], "aria-label": label, "aria-describedby": notice });
  const refusal = h("p", { class: "notice" });
  const printed = (value) => value.toLocaleString("en", { maximumSignificantDigits: 15 }).replace("-", "−");
  input.addEventListener("input", () => {
    const typed = numberIn(input.value.trim());
    input.ariaInvalid = String(!(Math.abs(typed) <= LIMIT));
    if (input.ariaInvalid === "false") numbers[place] = typed;
    refusal.textContent = `${label} must be a number from ${printed(-LIMIT)} to ${printed(LIMIT)}${input.value.includes(",") ? ", with no comma for thousands" : ""}. Until it is, ${printed(numbers[place])} is used.`;
    input.ariaInvalid === "false" ? refusal.remove() : $(notice).append(refusal);
  });
  return input;
}

function plane({ values, weights, context }, at) {
  const reach = Math.max(0.1, ...values.flat().map(Math.abs));
  const spot = ([right, up]) => [(120 * right) / reach, (-120 * up) / reach];
  const line = (from, to, attributes) => svg("polyline", { points: [spot(from), spot(to)].join(" "), ...attributes });
  const point = (where, label, colour, lift) => [
    svg("circle", { cx: spot(where)[0], cy: spot(where)[1], r: 5, fill: colour }),
    svg("text", { x: spot(where)[0], y: spot(where)[1] + lift, "text-anchor": "middle", fill: colour }, label),
  ];
  return svg(
    "svg",
    { viewBox: "-165 -150 330 300", "font-size": 14, role: "img", "aria-label": "The values and the context vector in a plane" },
    line([-reach, 0], [reach, 0], { stroke: "var(--rule)" }),
    line([0, -reach], [0, reach], { stroke: "var(--rule)" }),
    svg("polygon", { points: values.map(spot).join(" "), fill: "var(--blue)", "fill-opacity": 0.12 }),
    values.map((value, other) => line(value, context, { stroke: "var(--blue)", "stroke-width": 7 * weights[other] })),
    values.map((value, other) => point(value, `v${"₁₂₃"[other]} ${wordOf(data.words[other])}`, "var(--blue)", -11)),
    point(context, `y${"₁₂₃"[at]}`, "var(--orange)", 20),
  );
}

function showToy() {
  const [at, tokens, xs] = [+chosen("words"), data.words, data.vectors];
  const through = (name) => xs.map((x) => [0, 1].map((column) => dot(x, data.matrices[name].map((row) => row[column]))));
  const allowed = tokens.map((_, other) => other <= at || !$("causal").checked);
  put("causalHint", at === tokens.length - 1 ? "the last word has none" : "as a decoder does");
  const projected = { query: through("Q")[at], keys: through("K"), values: through("V"), scale: Math.SQRT1_2 };
  put("plane", plane(showSteps({ at, token: tokens[at], x: xs[at], tokens, xs, allowed, cross: false, ...projected }), at));
}

chips("words", data.words.map((each) => ` ${each}`), 1); // The middle word has one to see and one to mask.
table(
  "given",
  [],
  data.vectors.map((x, at) => [
    [symbol("x", at), " ", word(data.words[at])],
    ...x.map((_, place) => cell(x, place, `Word ${at + 1}, number ${place + 1}`, "givenNotice")),
  ]),
);
put(
  "matrices",
  ["Q", "K", "V"].map((name) => [
    h("i", {}, "W", h("sup", {}, name)),
    data.matrices[name].map((row, at) =>
      row.map((_, place) => cell(row, place, `Matrix ${name}, row ${at + 1}, column ${place + 1}`, `notice${name}`)),
    ),
    h("div", { id: `notice${name}`, "aria-live": "polite" }),
  ]),
);
document.addEventListener("input", showToy);
showToy();
