// softmax(q Kᵀ · scale + bias) V for one word, with each intermediate kept.

const sum = (values) => values.reduce((total, value) => total + value, 0);
const dot = (first, second) => sum(first.map((value, at) => value * second[at]));
const argmax = (values) => values.reduce((best, value, at) => (value > values[best] ? at : best), 0);

function softmax(scores) {
  const top = Math.max(...scores);
  const powers = scores.map((score) => Math.exp(score - top));
  const total = sum(powers);
  return powers.map((power) => power / total);
}

function attend(query, keys, values, scale, bias, allowed) {
  const dots = keys.map((key) => dot(query, key));
  const scaled = dots.map((value) => value * scale);
  const masked = scaled.map((value, at) => (allowed[at] ? value + (bias?.[at] ?? 0) : -Infinity));
  const weights = softmax(masked);
  const context = values[0].map((_, feature) => dot(weights, values.map((value) => value[feature])));
  return { dots, scaled, masked, weights, context };
}
