// The model from its embeddings to its softmax. Each attention is a button.

const capital = (text) => text[0].toUpperCase() + text.slice(1);

function showDiagram(first) {
  const { positions } = data.config;
  const added = { rotary: "; rotary positions in each block", relative: "; position biases in each block", alibi: "; ALiBi in each block", none: "" };
  const narrow = data.memory !== null;

  function block(stack, { name: application, layer }) {
    const { mixer, experts } = data.blocks[layer % data.blocks.length];
    const button = (kind) => {
      const name = `${stack}/${application}/${kind}_attention`;
      const disabled = !data.attentions.some((each) => each.name === name);
      if (disabled && mixer && kind === "self") return h("span", { class: "mixer" }, mixer);
      const label = `${capital(stack)}, layer ${application}, ${kind}-attention`;
      return radio("attention", name, name === first.name, narrow ? kind : `${kind}-attention`, { disabled, "aria-label": label });
    };
    const kinds = narrow && stack === "decoder" ? ["self", "cross"] : ["self"];
    const network = h("span", {}, narrow ? h("abbr", { title: experts ?? "feed-forward network" }, experts ? "MoE" : "FF") : (experts ?? "feed-forward"));
    return h("div", { class: "block" }, h("span", {}, application), kinds.map(button), network);
  }

  const column = (stack) =>
    h(
      "div",
      { class: "stack" },
      h("h3", {}, `${capital(stack)} × ${data.stacks[stack].applied.length}`),
      h("div", {}, `Embeddings${added[positions] ?? " + positions"}`),
      data.stacks[stack].applied.map((each) => block(stack, each)),
      narrow && stack === "encoder"
        ? h("div", { class: "memory" }, "To cross-attention\u00a0↗")
        : [h("div", {}, "Linear"), h("div", {}, "Softmax")],
    );
  put("diagram", ["encoder", "decoder"].filter((stack) => stack in data.stacks).map(column));
}
