// The formula written out for the word at `at`, as the switches have it.

function showSteps({ at, token, x, query, tokens, xs, keys, values, scale, bias, allowed, cross, remark = "" }) {
  const learned = $("learned").checked;
  $("alone").disabled = cross;
  $("alone").checked &&= !cross;
  put("learnedHint", cross ? "off: q = x, and k = v = m" : "off: Q = K = V = the word vectors");
  put("aloneHint", cross ? "only in self-attention" : "then y = v");
  if (!learned) [query, keys, values] = [x, xs, xs];
  if ($("alone").checked) allowed = allowed.map((_, other) => other === at);
  const usual = query.length ** -0.5;
  const factor = !$("scaled").checked ? 1 : learned && scale !== 1 ? scale : usual;
  const found = attend(query, keys, values, factor, bias, allowed);

  const numbered = (text, place) => [h("span", { class: "quiet" }, `${place + 1} `), word(text)];
  const made = (letter, input) =>
    h("span", {}, h("i", {}, letter), " = ", h("i", {}, input, learned ? ["W", h("sup", {}, letter.toUpperCase())] : []));
  const offered = cross ? "m" : "x";
  const kind = (other) => (allowed[other] ? false : "masked");
  const unprojected = cross ? "Here the query is that vector itself." : "Here all three are that vector itself.";
  const source = cross ? ` The keys and values ${learned ? "come from" : "are"} the encoder’s output, m.` : "";
  put("projection", learned ? `Three matrices make them${remark}.` : unprojected, source);
  table("asking", ["Looks", ["Vector ", h("i", {}, "x")], made("q", "x")], [[numbered(token, at), vector(x), vector(query)]]);
  table(
    "offering",
    ["Is looked at", ["Vector ", h("i", {}, offered)], made("k", offered), made("v", offered)],
    tokens.map((text, other) => ({
      kind: kind(other),
      cells: [numbered(text, other), ...[xs, keys, values].map((all) => vector(all[other]))],
    })),
  );

  const best = argmax(found.weights);
  const terms = (parts) => parts.map((part, place) => [place ? " + " : "", h("span", { class: "term" }, part)]);
  const bracketed = (value) => (value < 0 ? `(${fixed(value)})` : fixed(value));
  const products = query.slice(0, 3).map((value, feature) => `${bracketed(value)} × ${bracketed(keys[best][feature])}`);
  const total = ` = ${fixed(found.dots[best])}`;
  put("dot", symbol("q", at), " · ", symbol("k", best), " = ", terms(query.length > 3 ? [...products, "…"] : products), total);
  const scaling = factor === 1 ? "Not scaled" : Math.abs(factor / usual - 1) < 1e-6 ? `÷ √${query.length}` : `× ${fixed(factor, 3)}`;
  put("width", String(query.length));
  const ifBias = (cell) => (bias ? [cell] : []);
  table(
    "arithmetic",
    ["Word", [symbol("q", at), " · ", h("i", {}, "k")], scaling, ...ifBias("+ position bias"), "Masked", "Softmax"],
    tokens.map((text, other) => ({
      kind: other === best ? "marked" : kind(other),
      cells: [
        numbered(text, other),
        fixed(found.dots[other]),
        fixed(found.scaled[other]),
        ...ifBias(fixed(bias?.[other] ?? 0)),
        fixed(found.masked[other]),
        meter(found.weights[other], fixed(found.weights[other], 3)),
      ],
    })),
    ["Sum", "", "", ...ifBias(""), "", meter(1, fixed(sum(found.weights), 3))],
  );

  const seen = range(tokens.length).filter((other) => allowed[other]);
  const symbols = seen.map((other) => [symbol("w", at, other), symbol("v", other)]);
  put(
    "context",
    [
      terms(symbols.length > 8 ? [...symbols.slice(0, 3), "…", symbols.at(-1)] : symbols),
      terms(seen.map((other) => [`${fixed(found.weights[other], 3)} `, symbol("v", other)])),
      vector(found.context),
    ].map((side) => h("p", {}, symbol("y", at), " = ", side)),
  );
  return { values, ...found };
}
