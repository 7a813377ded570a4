// Learning curves: any logged metric against steps, tokens, FLOPs or time.

const AXES = { step: "steps", tokens: "tokens", flops: "FLOPs", seconds: "seconds" };
const GREY_POINTS = 8000; // Rows that are not in colour are drawn more coarsely, or a click would be slow.
const MOST_LANES = 12;
const BLOWING_UP = /loss|perplexity|bits|error|(gradient|update|parameter)_norm|activation_rms|largest_score/;
const allRuns = report.rows.flatMap((row) => row.runs);
const loggedMetrics = unique(
  allRuns.flatMap((run) =>
    Object.entries(run.logs).flatMap(([split, log]) =>
      Object.keys(log).filter((name) => !(name in AXES)).map((name) => `${split}.${name}`),
    ),
  ),
);

// A run's values of a metric such as "valid.loss", or null if it has none along that axis.
function curveOf(run, metric, axis) {
  const [, split, name] = metric.match(/^(\w+)\.(.*)$/s);
  const log = run.logs[split];
  const along = axis === "step" ? log?.step : run.perToken[axis] && log?.tokens?.map((x) => x * run.perToken[axis]);
  if (!along || !Object.hasOwn(log, name)) return null;
  const isKnown = (_, at) => log[name][at] !== null;
  const y = log[name].filter(isKnown);
  return y.length ? { run, x: along.filter(isKnown), y } : null;
}

const shownCurves = (metric, axis) =>
  shownRows().flatMap((row) =>
    row.runs.map((run) => curveOf(run, metric, axis)).filter(Boolean).map((curve) => ({ row, ...curve })),
  );

// A loss or a norm may blow up. Then the axis fits the runs that ended well, short of their spikes.
// Each group was scored on its own text, so each has its own healthy runs.
function fittingAxis(curves, metric, isLog) {
  const canBlowUp = metric === report.metric ? report.isLowerBetter : BLOWING_UP.test(metric);
  const ranges = [...Map.groupBy(curves, ({ row }) => row.group).values()].map((group) => {
    const ended = group.filter(({ run }) => run.state !== "failed");
    if (!ended.length && curves.some(({ run }) => run.state !== "failed")) return [Infinity, -Infinity];
    const ends = (some) => some.map(({ y }) => y.at(-1));
    const kept = [least(group.map(({ y }) => y[0])), ...ends(ended.filter(({ row }) => mustShow(row)))];
    const limit = canBlowUp ? limitOf(ends(ended.length ? ended : group), kept) : Infinity;
    const healthy = group.filter(({ y }) => y.at(-1) <= limit);
    const peaks = healthy.map(({ y }) => most(y));
    const high = canBlowUp && median(peaks) > 0 ? Math.min(most(peaks), most([3 * median(peaks), ...ends(healthy)])) : most(peaks);
    return [least(healthy.map(({ y }) => least(isLog ? y.filter((x) => x > 0) : y))), high];
  });
  const [low, high] = [least(ranges.map(([low]) => low)), most(ranges.map(([, high]) => high))];
  return { low, high, ...(low <= high ? axisOver(low, high, isLog) : {}) };
}

// Several curves as one trace, with gaps between them.
function joined(curves, stride = 1) {
  const thinned = (values) => [...values.filter((_, at) => at % stride === 0 || at === values.length - 1), null];
  return {
    x: curves.flatMap(({ x }) => thinned(x)),
    y: curves.flatMap(({ y }) => thinned(y)),
    text: curves.flatMap(({ run, x }) => thinned(x).fill(plain(cut(run.name, 70)))),
    mode: curves.some(({ x }) => x.length < 3) ? "lines+markers" : "lines",
    hovertemplate: "%{text}<br>%{y:.4g} at %{x:.4~s}<extra></extra>",
  };
}

// Where each curve leaves the top of the chart for good, and where a failed run ends.
// They lie in a strip above the chart, and those at about the same place in lanes of their own.
function marksOf(rows, { metric, axis }, high) {
  const marks = rows.flatMap((row) =>
    row.runs.flatMap((run) => {
      const { x, y } = curveOf(run, metric, axis) ?? {};
      const about = (what) => ({ text: `${plain(cut(run.name, 70))}<br>${what}`, colour: row.colour });
      if (run.state === "failed") return { x: curveOf(run, "train.loss", axis)?.x.at(-1) ?? 0, symbol: "x", ...about("failed") };
      return y?.at(-1) > high ? { x: x[y.findLastIndex((value) => value <= high) + 1], symbol: "triangle-up", ...about(`ends at ${rounded(y.at(-1))}`) } : [];
    }),
  );
  const all = (key) => marks.map((mark) => mark[key]);
  const reach = 0.03 * most(shownCurves("train.loss", axis).map(({ x }) => x.at(-1)));
  const y = marks.map(({ x }, at) => marks.slice(0, at).filter((other) => !(Math.abs(other.x - x) > reach)).length % MOST_LANES);
  const marker = { color: all("colour"), symbol: all("symbol"), size: 10 };
  return { x: all("x"), y, yaxis: "y2", text: all("text"), marker, mode: "markers", hoverinfo: "text", showlegend: false };
}

function describeCurves({ metric, axis, logX, logY }, width) {
  const [inColour, curves] = [rowsInColour(), shownCurves(metric, axis)];
  const [front, back] = [true, false].map((wanted) => curves.filter(({ row }) => inColour.includes(row) === wanted));
  const { high, low, ...yaxis } = fittingAxis(chosenRows().length ? front : curves, metric, logY);
  const { labelOf, legendTitle } = legendFor(inColour, report.fields, width);
  const traces = [];
  if (back.length) {
    const stride = Math.ceil(back.reduce((sum, { x }) => sum + x.length, 0) / GREY_POINTS);
    traces.push({ ...joined(back, stride), name: "other rows", line: { color: "#8884", width: 1 }, marker: { size: 3 } });
  }
  for (const row of inColour) {
    const own = front.filter((curve) => curve.row === row);
    const name = labelOf(row) + (row.isBaseline ? " (baseline)" : "") + (own.some(({ y }) => y.at(-1) > high) ? " ▲" : "");
    if (own.length) traces.push({ ...joined(own), name, line: { color: row.colour, dash: row.dash, width: 1.8 } });
  }
  const marks = marksOf(chosenRows().length ? inColour : shownRows(), { metric, axis }, high);
  const lanes = most([0, ...marks.y.map((lane) => lane + 1)]);
  const [height, below] = [260 + 13 * lanes, 260 / (260 + 13 * lanes)];
  const xaxis = { title: { text: AXES[axis] }, ...(logX ? logTicks(curves.flatMap(({ x }) => [x[0], x.at(-1)])) : { type: "linear" }) };
  const strip = lanes ? { yaxis2: { domain: [below, 1], range: [-0.5, lanes - 0.5], visible: false, fixedrange: true } } : {};
  const layout = { height, legendTitle, xaxis, yaxis: { ...yaxis, title: { text: spaced(metric) }, domain: [0, below] }, ...strip };
  return { name: metric, traces: [...traces, ...(lanes ? [marks] : [])], layout };
}

const usualMetrics = [report.metric, report.metric.replace(".", ".sample_"), "valid.loss"];
const firstMetrics = ["train.loss", usualMetrics.find((name) => loggedMetrics.includes(name))];
for (const metric of firstMetrics.filter((name) => loggedMetrics.includes(name))) {
  const axes = Object.entries(AXES).filter(([axis]) => axis === "step" || allRuns.some((run) => run.perToken[axis]));
  const controls = {
    metric: control("Metric", loggedMetrics.map((name) => [name, name.replace(".", " ")]), metric),
    axis: control("against", axes, report.scaling?.budgets.length ? "flops" : "step"),
    logX: control("log x"),
    logY: control("log y"),
  };
  const { low, high } = fittingAxis(shownCurves(metric, "step"), metric, false);
  controls.logY.input.checked = /loss/.test(metric) && low > 0 && high > 10 * low;
  controls.logX.input.checked = controls.axis.input.value === "flops";
  addFigure("curves", controls, describeCurves, { followsChoice: true });
}
