// Makes elements. A string always becomes text, never markup.

const SVG = "http://www.w3.org/2000/svg";

/** `el("p.hint", {title: "..."}, "text", child)`. The properties may be left out. */
export function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  if (children[0]?.constructor === Object) Object.assign(element, children.shift());
  fill(element, children);
  return element;
}

export function svg(tag, attributes, ...children) {
  const element = document.createElementNS(SVG, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

/** Replaces an element's children. Lists are flattened; null, undefined and false are left out. */
export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => (child ?? false) !== false));
}

export function link(href, label, style = "") {
  return el(`a${style}`, { href }, label);
}

export function button(label, onclick, style = "") {
  return el(`button${style}`, { type: "button", onclick }, label);
}

export function select(choices, value, onchange) {
  const options = choices.map((choice) => el("option", choice));
  const element = el("select", options);
  element.value = value;
  element.onchange = () => onchange(element.value);
  return element;
}

/** A form that runs `onsubmit` in place of being sent. */
export function form(style, onsubmit, ...children) {
  const element = el(`form${style}`, children);
  element.onsubmit = (event) => {
    event.preventDefault();
    onsubmit();
  };
  return element;
}
