// What the reader has chosen lies in the address, so that Back, a reload and a link all show it again.

function remember({ isTrusted }) {
  const inputs = [...document.querySelectorAll('input:not([type="radio"]:not(:checked))')];
  const state = new URLSearchParams(inputs.map((each) => [each.name, each.type === "checkbox" ? +each.checked : each.value]));
  try {
    if (isTrusted) history.replaceState(null, "", `${location.href.split("#")[0]}#${state}`);
  } catch {} // A notebook's frame may have no address of its own.
}

// Sets each control as the reader would. The attention comes first, because the other choices depend on it.
function recall() {
  const state = [...new URLSearchParams(location.hash.slice(1))].sort(([a], [b]) => (b === "attention") - (a === "attention"));
  for (const [name, value] of state) {
    const input = [...document.getElementsByName(name)].find((each) => each.matches("input:enabled") && (each.type !== "radio" || each.value === value));
    if (!input) continue;
    Object.assign(input, ["radio", "checkbox"].includes(input.type) ? { checked: input.type === "radio" || value === "1" } : { value });
    for (const kind of ["input", "change"]) input.dispatchEvent(new Event(kind, { bubbles: true }));
  }
}

for (const kind of ["input", "change", "click", "keyup"]) addEventListener(kind, remember);
for (const kind of ["pageshow", "hashchange"]) addEventListener(kind, () => setTimeout(recall)); // After the browser's own restoring.
