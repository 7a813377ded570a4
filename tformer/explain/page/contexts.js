// How alike two vectors are after each block: a word in two sentences, or with and without positions.

const lastWord = (stack) => Math.max(0, stack.special.lastIndexOf(false));

// The same token in the second sentence or else the same word, or −1.
function twinOf(token) {
  const { words } = data.contexts;
  const loosely = (text) => text.trim().toLowerCase();
  return words.includes(token) ? words.lastIndexOf(token) : words.map(loosely).lastIndexOf(loosely(token));
}

// Whole words, not tokens: two sentences nearly always share a full stop or a part of a word.
function sharesAWord(first, second) {
  const segmenter = new Intl.Segmenter("en", { granularity: "word" });
  const wordsOf = (text) => [...segmenter.segment(text.normalize().toLowerCase())].flatMap((each) => (each.isWordLike ? each.segment : []));
  const known = new Set(wordsOf(first));
  return wordsOf(second).some((each) => known.has(each));
}

function setUpContexts() {
  const own = data.stacks[data.contexts.stack];
  let first = lastWord(own);
  if (data.contexts.between) {
    const lengths = own.words.map((token, at) => (own.special[at] || twinOf(token) < 0 ? 0 : token.trim().length + at / 1000));
    if (Math.max(...lengths)) first = argmax(lengths); // The longest shared word is seldom "the".
    const twin = twinOf(own.words[first]);
    chips("second", data.contexts.words, twin < 0 ? lastWord(data.contexts) : twin);
    $("unshared").hidden = sharesAWord($("text").textContent, $("compare").textContent);
    explainNumbered("secondNumbered", data.contexts.words);
  }
  chips("first", own.words, first);
}

function followTwin() {
  const twin = data.contexts.between ? twinOf(data.stacks[data.contexts.stack].words[chosen("first")]) : -1;
  if (twin >= 0) choose("second", twin);
  showContexts();
}

function showContexts() {
  const { unplaced, between, betweenUnplaced } = data.contexts;
  const stages = range(unplaced.shape[0]);
  const along = (packed, ...places) => stages.map((stage) => unpack(packed, stage, ...places));
  const first = +chosen("first");
  const token = data.stacks[data.contexts.stack].words[first];
  const series = [[[word(token), " with and without positions"], along(unplaced, first), "var(--ink)", "2 4"]];
  if (between) {
    const second = +chosen("second");
    const pair = () => [word(token), " and ", word(data.contexts.words[second])];
    const mean = (values) => sum(values) / values.length;
    $("unlike").hidden = token === data.contexts.words[second] || !$("unshared").hidden;
    series.unshift(
      [pair(), along(between, first, second), "var(--blue)", "none"],
      [[pair(), ", without positions"], along(betweenUnplaced, first, second), "var(--orange)", "9 5"],
    );
    series.push(["Any two words, on average", along(between).map((pairs) => mean(pairs.flat())), "var(--quiet)", "12 3 2 3"]);
  }
  const names = ["Input", ...data.stacks[data.contexts.stack].stages.map(capital)];
  const low = Math.min(0.75, Math.floor(4 * Math.min(...series.flatMap(([, values]) => values))) / 4);
  const width = Math.min(600, $("chart").clientWidth);
  const x = (stage) => 50 + ((width - 70) * stage) / (stages.length - 1);
  const y = (value) => 12 + (170 * (1 - value)) / (1 - low);
  const stroke = (colour, dashes) => ({ fill: "none", stroke: colour, "stroke-width": 2.5, "stroke-dasharray": dashes });
  put(
    "chart",
    svg(
      "svg",
      { width, height: 225, role: "img", "aria-label": "The table below, as a chart", ...FONT, "font-size": 12 },
      range(Math.round(4 * (1 - low)) + 1).map((step) => [
        svg("path", { d: `M50 ${y(1 - step / 4)}H${width - 20}`, stroke: "var(--rule)" }),
        svg("text", { x: 42, y: y(1 - step / 4) + 4, "text-anchor": "end" }, fixed(1 - step / 4)),
      ]),
      names.map((name, stage) =>
        stage % Math.ceil((stages.length * 36) / width) ? [] : svg("text", { x: x(stage), y: 200, "text-anchor": "middle" }, name),
      ),
      svg("text", { x: width / 2 + 15, y: 219, "text-anchor": "middle" }, `Cosine after each layer of the ${data.contexts.stack}`),
      series.map(([, values, ...style]) =>
        svg("polyline", { points: values.map((value, stage) => [x(stage), y(value)]).join(" "), ...stroke(...style) }),
      ),
    ),
  );
  const key = (style) => svg("svg", { width: 30, height: 10, style: "display: inline" }, svg("path", { d: "M0 5H24", ...stroke(...style) }));
  table("cosines", ["Layer", ...names], series.map(([name, values, ...style]) => [[key(style), name], ...values.map((value) => fixed(value))]));
}
