// The page of a trained model: what is chosen, and what each choice redraws.

const lastStack = data.stacks.decoder ?? data.stacks.encoder;
function usualWord(stack) {
  if (stack === lastStack && data.memory) return 0;
  return (data.stacks.decoder ? undefined : data.gaps[0]) ?? lastWord(stack);
}
const isolated = (token) => `\u2068${wordOf(token)}\u2069`;

function current() {
  const attention = data.attentions.find((each) => each.name === chosen("attention"));
  const [own, head] = [data.stacks[attention.stack], +chosen("heads")];
  const other = attention.cross ? data.stacks.encoder : own;
  const writing = (token, at) => `${isolated(token)} → ${isolated(own.words[at + 1] ?? data.ending)}`;
  return {
    attention,
    own,
    other,
    head,
    title: `${capital(attention.stack)}, layer ${attention.layer}, ${attention.cross ? "cross" : "self"}-attention, head ${head}`,
    rows: own.words.map(attention.cross ? writing : wordOf),
    columns: other.words.map(wordOf),
    weights: unpack(attention.weights, head),
    allowed: own.words.map((_, i) => other.words.map((_, j) => attention.cross || !own.mask || unpack(own.mask, i, j) > 0)),
  };
}

let shownStack;
function showAttention() {
  const { attention, own, head, allowed } = current();
  if (own !== shownStack) chips("words", own.words, usualWord((shownStack = own)));
  $("untapped")?.toggleAttribute("hidden", attention.tapped);
  put("glance", unpack(attention.weights).map((each, at) => radio("glance", at, at === head, [thumbnail(each, allowed), `Head ${at}`])));
  showHead();
}

function showHead() {
  const view = current();
  choose("glance", view.head);
  const hint = view.attention.cross ? "Rows show: token read → token written." : "Follow a word:";
  put("choice", h("b", {}, view.title), ". ", h("span", { class: "quiet" }, hint));
  put("map", heatMap(view, view.title));
  showWord(view);
}

function showWord(view = current()) {
  const { attention, own, other, head } = view;
  const at = +chosen("words");
  const shared = Math.floor((head * attention.keys.shape[0]) / data.config.num_heads);
  const turned = data.config.positions === "rotary" && !attention.cross;
  const further = [data.config.bias && "a bias", data.config.qk_norm && "a norm", turned && "a turn for the position"].filter(Boolean);
  for (const row of $("map").querySelectorAll("[data-row]")) row.firstChild.classList.toggle("chosen", +row.dataset.row === at);
  put("lines", lines(view, at));
  showSteps({
    at,
    token: own.words[at],
    x: unpack(attention.input, at),
    query: unpack(attention.queries, head, at),
    tokens: other.words,
    xs: unpack(attention.cross ? data.memory : attention.input),
    keys: unpack(attention.keys, shared),
    values: unpack(attention.values, shared),
    scale: data.scale,
    bias: own.bias && !attention.cross ? unpack(own.bias, head % own.bias.shape[0], at) : null,
    allowed: view.allowed[at],
    cross: attention.cross,
    remark: further.length ? `; the numbers here include ${further.join(" and ")}` : "",
  });
}

const redraw = {
  attention: showAttention,
  heads: showHead,
  glance: () => {
    choose("heads", chosen("glance"));
    showHead();
  },
  first: followTwin,
  second: showContexts,
  places: showPredictions,
};
document.addEventListener("change", ({ target }) => (redraw[target.name] ?? showWord)());
document.addEventListener("click", ({ target }) => {
  const row = target.closest("[data-row]");
  if (!row) return;
  choose("words", row.dataset.row);
  showWord();
});
$("save").addEventListener("click", () => {
  const view = current();
  save(heatMap(view, view.title, true), `${view.attention.name.replaceAll("/", "-")}-head-${view.head}`);
});

if (Math.abs(data.scale - 1) < 1e-6) {
  data.scale = 1; // As in T5, which leaves the scaling out.
  $("scaled").checked = false;
}
showDiagram(data.attentions.findLast((each) => each.cross) ?? data.attentions[0]);
setUpContexts();
showAttention();
showContexts();
if (data.predictions) {
  chips("places", lastStack.words, usualWord(lastStack));
  showPredictions();
}
