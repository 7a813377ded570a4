// A sentence as a row of buttons, one for each token, in the order in which its scripts are written.

// `Tokenizer.labels` numbers the tokens that share a character, as in "😀 1/2" and "😀 2/2".
const NUMBERED = /^(.+) (\d)\/\d$/su;
const NUMBERED_NOTE = "Tokens marked 1/2, 2/2 and so on each hold some bytes of one character";
const SPECIAL = /^\s*(<.+>|\[.+\])$/;
const RIGHT_TO_LEFT = /[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\u{10800}-\u{10fff}\u{1e800}-\u{1efff}]/u;
const spelling = (token) => (SPECIAL.test(token) ? "" : token.replace(NUMBERED, "$1"));

// A browser takes each button for a neutral object, so this is the Unicode bidirectional algorithm, on whole tokens.
function directions(texts) {
  const strong = texts.map((text) => text.match(/\p{L}/u)?.[0]).map((letter) => letter && (RIGHT_TO_LEFT.test(letter) ? "rtl" : "ltr"));
  const base = strong.find(Boolean) ?? "ltr";
  const before = (known, at) => known.slice(0, at).findLast(Boolean) ?? base;
  // A number goes with the letters before it, and punctuation with its two neighbours if they agree.
  const known = strong.map((own, at) => own ?? (/\p{Nd}/u.test(texts[at]) ? before(strong, at) : undefined));
  const opened = [];
  const each = known.map((own, at) => {
    const closes = !own && /\p{Pe}/u.test(texts[at]) ? opened.pop() : undefined;
    const direction = own ?? closes ?? (before(known, at) === (known.slice(at).find(Boolean) ?? base) ? before(known, at) : base);
    if (/\p{Ps}\P{Pe}*$/u.test(texts[at])) opened.push(direction);
    return direction;
  });
  return { base, each };
}

// Splits places into runs. A place joins the run before it if `continues` says so.
function runs(places, continues) {
  const found = [];
  places.forEach((at, index) => (index && continues(at) ? found.at(-1).push(at) : found.push([at])));
  return found;
}

// Fills the paragraph `id` with a note on numbered tokens, or hides it if there are none.
function explainNumbered(id, tokens) {
  const example = tokens.find((token) => NUMBERED.test(token));
  $(id).hidden = !example;
  if (example) put(id, NUMBERED_NOTE, ", such as ", h("q", {}, word(spelling(example))), ": the tokenizer cuts between bytes.");
}

function chips(id, tokens, first) {
  const texts = tokens.map(spelling);
  const { base, each } = directions(texts);
  const repeats = (at) => tokens[at].match(NUMBERED)?.[2] > 1;
  const inWord = (at) => repeats(at) || (/^[\p{L}\p{M}\p{N}]/u.test(texts[at]) && /[\p{L}\p{M}\p{N}]$/u.test(texts[at - 1] ?? ""));
  const inNumber = (at) => {
    const [before, after] = [texts.slice(0, at).join(""), texts.slice(at).join("")];
    return /\p{Nd}$/u.test(before) ? repeats(at) || /^[.,:/]?\p{Nd}/u.test(after) : /\p{Nd}[.,:/]$/u.test(before) && /^\p{Nd}/u.test(after);
  };
  function chip(at) {
    // Brackets face the way that their run goes. The arrow keys go the sentence's way, or they would turn back at each run.
    const label = radio(id, at, at === first, word(tokens[at], /^[\p{P}\s]+$/u.test(texts[at]) && each[at]), { dir: base });
    label.classList.toggle("joined", inWord(at));
    return label;
  }
  // A number's digits run from left to right in every script.
  const number = (places) => (places.length > 1 ? h("span", { dir: "ltr", class: "number" }, places.map(chip)) : chip(places[0]));
  const run = (places) => h("span", { dir: each[places[0]] }, each[places[0]] === "rtl" ? runs(places, inNumber).map(number) : places.map(chip));
  $(id).dir = base;
  put(id, runs(range(tokens.length), (at) => each[at] === each[at - 1]).map(run));
}
