// The page of a trained model: what is chosen, and what each choice redraws.

const lastStack = data.stacks.decoder ?? data.stacks.encoder;
function usualWord(stack) {
  if (stack === lastStack && data.memory) return 0;
  return (data.stacks.decoder ? undefined : data.gaps[0]) ?? lastWord(stack);
}

const chosenAttention = () => data.attentions.find((each) => each.name === chosen("attention"));
function current() {
  const attention = chosenAttention();
  const [own, head] = [data.stacks[attention.stack], +chosen("heads")];
  const { mask, bias } = attention.cross ? {} : own.settings[attention.setting];
  const other = attention.cross ? data.stacks.encoder : own;
  const followed = attention.cross ? [...own.words.slice(1), data.ending] : own.words; // Cross-attention serves the word that is written.
  const writing = (token, at) => [token, followed[at]].map(wordOf).map(isolated).join(" → ");
  return {
    ...{ attention, own, other, head, bias, followed },
    title: `${capital(attention.stack)}, layer ${attention.layer}, ${attention.cross ? "cross" : "self"}-attention, head ${head}`,
    rows: own.words.map(attention.cross ? writing : wordOf),
    columns: other.words.map(wordOf),
    weights: unpack(attention.weights, head),
    allowed: own.words.map((_, i) => other.words.map((_, j) => !mask || unpack(mask, i, j) > 0)),
  };
}

// The chosen cell lies in the chosen word's row. Until the reader picks a column, it is the row's largest weight.
const chosenCell = ({ weights }, row = +chosen("words")) => [row, $("column").value in weights[row] ? +$("column").value : argmax(weights[row])];

// The blocks of a pattern may differ in their number of heads.
function showHeadChoice() {
  const [count] = chosenAttention().queries.shape;
  if ($("heads").querySelectorAll("input").length === count) return;
  put("heads", h("span", { class: "quiet" }, "Head "), range(count).map((head) => radio("heads", head, !head, String(head))));
}

let shown = {};
function showAttention() {
  showHeadChoice();
  const { attention, own, other, head, allowed, followed } = current();
  const otherWords = own !== shown.own || other !== shown.other;
  if (otherWords) chips("words", followed, own === shown.own ? +chosen("words") : usualWord(own));
  if (otherWords) $("column").value = "";
  shown = { own, other };
  $("own")?.toggleAttribute("hidden", !attention.own);
  $("own-name")?.replaceChildren(attention.own ?? "");
  $("untapped")?.toggleAttribute("hidden", attention.tapped);
  put("glance", unpack(attention.weights).map((each, at) => radio("glance", at, at === head, [thumbnail(each, allowed), `Head ${at}`])));
  showHead();
  if (otherWords) revealChosen();
  if (otherWords && allowed[0].includes(false)) $("cells").scrollLeft = 0; // Further right, the first rows are all masked.
}

function showHead() {
  const view = current();
  choose("glance", view.head);
  const hint = view.attention.cross ? "Follow a word as it is written:" : "Follow a word:";
  put("choice", h("b", {}, view.title), ". ", h("span", { class: "quiet" }, hint));
  showMap(view);
  showWord(view);
}

const wordTables = [$("offering"), $("arithmetic")];
function showWord(view = current()) {
  const { attention, own, other, head, bias } = view;
  const [at, column] = chosenCell(view);
  const shared = Math.floor((head * attention.keys.shape[0]) / attention.queries.shape[0]);
  const turned = data.config.positions === "rotary" && !attention.cross;
  const biased = data.config.attention_bias ? data.config.attention_bias !== "none" : data.config.bias;
  const further = [biased && "a bias", attention.qkNorm && "a norm", turned && "a turn for the position"].filter(Boolean);
  showCell(view, at, column);
  put("lines", lines(view, at));
  showSteps({
    at,
    token: attention.cross ? `${wordOf(own.words[at])} → ${wordOf(view.followed[at])}` : own.words[at],
    x: unpack(attention.input, at),
    query: unpack(attention.queries, head, at),
    tokens: other.words,
    xs: unpack(attention.cross ? data.memory : attention.input),
    keys: unpack(attention.keys, shared),
    values: unpack(attention.values, shared),
    scale: attention.scale,
    bias: bias ? unpack(bias, head % bias.shape[0], at) : null,
    allowed: view.allowed[at],
    cross: attention.cross,
    remark: further.length ? `; the numbers here include ${further.join(" and ")}` : "",
  });
  const listed = attention.cross ? column : at; // In cross-attention the tables list the source.
  for (const table of wordTables) table.tBodies[0].rows[listed].cells[0].classList.add("chosen");
}

// Not part of `showWord`, so that a reader can scroll somewhere, and compare heads or switches there.
function revealChosen() {
  reveal($("words").querySelector(":checked"), $("words"));
  reveal($("cursor"), $("cells"));
  for (const table of wordTables) reveal(table.querySelector(".chosen"), table.parentElement, table.tHead.offsetHeight);
}

function pickCell(row, column) {
  choose("words", row);
  $("column").value = column ?? "";
  showWord();
  revealChosen();
}

const redraw = {
  attention: showAttention,
  heads: showHead,
  glance: () => {
    choose("heads", chosen("glance"));
    showHead();
  },
  words: () => pickCell(chosen("words")),
  first: followTwin,
  second: showContexts,
  places: showPredictions,
};
document.addEventListener("change", ({ target }) => (redraw[target.name] ?? showWord)());
document.addEventListener("click", ({ target }) => {
  const [row, column] = ["row", "column"].map((name) => target.closest(`[data-${name}]`)?.dataset[name]);
  if (row ?? column) pickCell(row ?? chosen("words"), column);
});
$("map").addEventListener("keydown", (event) => {
  const view = current();
  const next = cellAfter(event.key, view, ...chosenCell(view));
  if (!next || event.altKey || event.ctrlKey || event.metaKey) return; // Those are the browser's, such as Back.
  event.preventDefault();
  pickCell(...next);
  scrollPageToCursor();
});
let pageWidth = document.body.clientWidth;
addEventListener("resize", () => {
  if (pageWidth === document.body.clientWidth) return; // A phone's height changes whenever its address bar slides away.
  pageWidth = document.body.clientWidth;
  showContexts();
  revealChosen();
});
$("save").addEventListener("click", () => {
  const view = current();
  save(figure(view), `${view.attention.name.replaceAll("/", "-")}-head-${view.head}`);
});

if (data.attentions.every((each) => each.scale === 1)) $("scaled").checked = false; // As in T5, which leaves the scaling out.
showDiagram(data.attentions.findLast((each) => each.cross) ?? data.attentions[0]);
explainNumbered("numbered", Object.values(data.stacks).flatMap((stack) => stack.words));
setUpContexts();
showAttention();
showContexts();
if (data.predictions) {
  chips("places", lastStack.words, usualWord(lastStack));
  showPredictions();
}
