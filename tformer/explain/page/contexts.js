// How alike two vectors are after each block: a word in two sentences, or with and without positions.

const lastWord = (stack) => Math.max(0, stack.special.lastIndexOf(false));

function setUpContexts() {
  const { stack, words, between } = data.contexts;
  const own = data.stacks[stack];
  let pair = [lastWord(own), 0];
  if (between) {
    // Of the words that both sentences have, the one whose two vectors part most.
    const stages = unpack(between);
    const parting = (i, j) =>
      own.special[i] ? -Infinity : 10 * (own.words[i].trim() === words[j].trim()) + stages[0][i][j] - Math.min(...stages.map((each) => each[i][j]));
    const pairs = own.words.flatMap((_, i) => words.map((_, j) => [i, j]));
    pair = pairs[argmax(pairs.map((each) => parting(...each)))];
    chips("second", words, pair[1]);
  }
  chips("first", own.words, pair[0]);
}

function showContexts() {
  const { unplaced, between, betweenUnplaced } = data.contexts;
  const stages = range(unplaced.shape[0]);
  const along = (packed, ...places) => stages.map((stage) => unpack(packed, stage, ...places));
  const first = +chosen("first");
  const series = [["The word with and without positions", along(unplaced, first), "var(--quiet)", "2 4"]];
  if (between) {
    series.unshift(
      ["The two words", along(between, first, +chosen("second")), "var(--blue)", "none"],
      ["The two words, both without positions", along(betweenUnplaced, first, +chosen("second")), "var(--orange)", "9 5"],
    );
  }
  const names = stages.map((stage) => (stage ? String(stage - 1) : "Input"));
  const low = Math.min(0.75, Math.floor(4 * Math.min(...series.flatMap(([, values]) => values))) / 4);
  const x = (stage) => 50 + (450 * stage) / (stages.length - 1);
  const y = (value) => 12 + (170 * (1 - value)) / (1 - low);
  const stroke = (colour, dashes) => ({ fill: "none", stroke: colour, "stroke-width": 2.5, "stroke-dasharray": dashes });
  put(
    "chart",
    svg(
      "svg",
      { viewBox: "0 0 520 225", role: "img", "aria-label": "The table below, as a chart", ...FONT, "font-size": 12 },
      range(Math.round(4 * (1 - low)) + 1).map((step) => [
        svg("path", { d: `M50 ${y(1 - step / 4)}H500`, stroke: "var(--rule)" }),
        svg("text", { x: 42, y: y(1 - step / 4) + 4, "text-anchor": "end" }, fixed(1 - step / 4)),
      ]),
      names.map((name, stage) =>
        stage % Math.ceil(stages.length / 14) ? [] : svg("text", { x: x(stage), y: 200, "text-anchor": "middle" }, name),
      ),
      svg("text", { x: 275, y: 219, "text-anchor": "middle" }, `Cosine after each layer of the ${data.contexts.stack}`),
      series.map(([, values, ...style]) =>
        svg("polyline", { points: values.map((value, stage) => [x(stage), y(value)]).join(" "), ...stroke(...style) }),
      ),
    ),
  );
  const key = (style) => svg("svg", { width: 30, height: 10, style: "display: inline" }, svg("path", { d: "M0 5H24", ...stroke(...style) }));
  table("cosines", ["Layer", ...names], series.map(([name, values, ...style]) => [[key(style), name], ...values.map((value) => fixed(value))]));
}
