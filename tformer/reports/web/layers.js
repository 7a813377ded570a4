// A run's diagnostics as a map of its layers over the steps.

const BY_LAYER = ["gradient_norm", "update_norm", "activation_rms", "attention_entropy", "largest_score"];
const layersOf = (run, quantity) => Object.keys(run.logs.train ?? {}).filter((name) => name.startsWith(`${quantity}/`));

// Of the first chosen row that has any, or else of the best.
function describeLayers({ quantity }) {
  const runs = [...chosenRows(), ...shownRows()].flatMap((row) => row.runs);
  const run = runs.find((run) => layersOf(run, quantity).length);
  if (!run) return;
  const [names, log] = [layersOf(run, quantity), run.logs.train];
  const isLog = /norm|rms/.test(quantity);
  const z = names.map((name) => log[name].map((x) => (!isLog || x === null ? x : x > 0 ? Math.log10(x) : null)));
  const known = z.flat().filter((x) => x !== null);
  const marks = [0, 0.5, 1].map((share) => least(known) + share * (most(known) - least(known)));
  const labels = names.map((name) => plain(cut(name.slice(quantity.length + 1), 30)));
  const trace = {
    ...{ type: "heatmap", x: log.step, z, ygap: 1, colorscale: "Viridis", hoverongaps: false },
    text: names.map((name, at) => log[name].map((x) => `${labels[at]}: ${x}`)),
    hovertemplate: "%{text} at step %{x:.0f}<extra></extra>",
    colorbar: {
      ...{ title: { text: quantity, side: "right" }, thickness: 12, tickvals: marks },
      ticktext: marks.map((x) => (isLog ? 10 ** x : x).toPrecision(2)),
    },
  };
  const xaxis = { title: { text: `steps of ${plain(cut(run.name, 36))}` }, showgrid: false };
  const yaxis = { tickvals: [...names.keys()], ticktext: labels, showgrid: false };
  return { name: quantity, traces: [trace], layout: { xaxis, yaxis, height: Math.max(200, 15 * names.length) } };
}

const diagnosed = BY_LAYER.filter((quantity) => allRuns.some((run) => layersOf(run, quantity).length));
for (const quantity of unique([diagnosed[0], diagnosed.at(diagnosed.length > 2 ? 2 : -1)]).filter(Boolean)) {
  const controls = { quantity: control("Quantity", diagnosed.map((name) => [name, name]), quantity) };
  addFigure("layers", controls, describeLayers, { followsChoice: true });
}
