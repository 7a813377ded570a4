// From logits to probabilities, at the model's end and after each earlier block.

function showPredictions() {
  const { tokens, best, logits, logTotals } = data.predictions;
  const place = +chosen("places");
  const stages = range(best.shape[0]).map((stage) =>
    unpack(logits, stage, place).map((logit, rank) => ({
      token: h("q", {}, h("bdi", {}, visible(tokens[unpack(best, stage, place, rank)]).replace(/�+/g, "[part of a character]"))),
      logit,
      probability: Math.exp(logit - unpack(logTotals, stage, place)),
    })),
  );
  const percent = (share) => `${fixed(100 * share, 1)}%`;
  const last = stages.at(-2); // The very last is the model without positions.
  const rest = Math.max(0, 1 - sum(last.map((each) => each.probability)));
  table(
    "candidates",
    ["Token", "Logit", "Probability"],
    last.map((each) => [each.token.cloneNode(true), fixed(each.logit), meter(each.probability, percent(each.probability))]),
    ["All others", "", meter(rest, percent(rest))],
  );
  const names = ["Input", ...lastStack.stages.map((each) => (each === "stack" ? "The whole stack" : `Layer ${each}`)), "Without positions"];
  table(
    "lens",
    ["", "First", "Second", "Third"],
    stages.map((candidates, stage) => ({
      kind: candidates === last && "marked",
      cells: [names[stage], ...candidates.slice(0, 3).map((each) => [each.token, " ", h("small", {}, percent(each.probability))])],
    })),
  );
}
