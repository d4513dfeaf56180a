// Builds the page's elements. Every string becomes a text node, so a model's text is never read as HTML.

const ROWS_A_PAGE = 20;

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.flat().filter((child) => child || child === 0));
  return made;
}

/** Returns a user's or a model's text, in which each line runs in the direction of its own script. */
function text(value) {
  return element("div", { className: "text", dir: "auto" }, typeof value === "string" ? value : JSON.stringify(value));
}

function labelled(label, control) {
  control.ariaLabel = label;
  return element("label", {}, `${label} `, control);
}

/** Gives a select element these options, each a value and a label. It keeps its choice if that is still among them. */
function setOptions(select, options, preferred = select.value) {
  select.replaceChildren(...options.map(([value, label]) => element("option", { value }, label)));
  if (options.some(([value]) => String(value) === String(preferred))) select.value = preferred;
}

/** Returns a list that shows one page of its items at a time. */
function paged(items, render) {
  const rows = element("div");
  const position = element("span");
  const previous = element("button", { onclick: () => show(first - ROWS_A_PAGE) }, "Previous");
  const next = element("button", { onclick: () => show(first + ROWS_A_PAGE) }, "Next");
  let first = 0;

  function show(start) {
    first = start;
    const end = Math.min(first + ROWS_A_PAGE, items.length);
    rows.replaceChildren(...items.slice(first, end).map(render));
    position.textContent = `${first + 1} to ${end} of ${items.length}`;
    previous.disabled = first === 0;
    next.disabled = end === items.length;
  }

  show(0);
  const controls = element("div", { className: "controls" }, previous, position, next);
  return element("div", {}, items.length > ROWS_A_PAGE && controls, rows);
}

/** Returns the data that the page holds under a name, or null. */
function embedded(name) {
  return JSON.parse(document.getElementById(name)?.textContent ?? "null");
}
