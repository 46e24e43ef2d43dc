// Makes elements, and brings the page in line with a new drawing. A string is always text.

const SVG_TAGS = new Set(["svg", "g", "path", "line", "polyline", "polygon", "circle", "ellipse", "rect", "text", "title"]);

// The dashboard's own elements, with the names of their handlers. Only these are patched in place.
const patchable = new WeakMap();

/** For a catalogue's page. The element is shown as it is, so its drawings and handlers stay its own. */
export function element(tag, { style, ...attributes } = {}, ...children) {
  const node = SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node[name.toLowerCase()] = value;
    else if (value != null && (value !== false || name.includes("-"))) node.setAttribute(name, value);
  }
  // The content security policy allows styles only through the object model.
  if (typeof style === "string") node.style.cssText = style;
  else Object.assign(node.style, style);
  for (const child of children.flat(Infinity)) if (child != null && child !== false) node.append(child);
  if (attributes.value != null && ["select", "textarea"].includes(tag)) node.value = attributes.value;
  return node;
}

/** Like `element`, but a later drawing patches it, which keeps its focus, scrolling and open list. */
export function h(tag, attributes = {}, ...children) {
  const node = element(tag, attributes, ...children);
  patchable.set(node, Object.keys(attributes).filter((name) => name.startsWith("on")));
  return node;
}

/** Gives `shown` this content. */
export function update(shown, ...content) {
  const focused = document.activeElement;
  const path = shown.contains(focused) ? pathTo(focused, shown) : null;
  patchChildren(shown, h("div", {}, content));
  if (path && !focused.isConnected) passFocus(focused, path.reduce((node, index) => node?.children[index], shown));
}

/** Whether the viewer is in the middle of using a control that an update would replace. */
export function isInUse(root) {
  return [...root.querySelectorAll(":is(button:active, input:active, select:open)")].some((it) => !patchable.has(it));
}

function patchChildren(shown, fresh) {
  const [old, wanted] = [[...shown.childNodes], [...fresh.childNodes]];
  old.slice(wanted.length).forEach((node) => node.remove());
  wanted.forEach((node, index) => {
    const twin = old[index];
    if (!twin) shown.append(node);
    else if (twin.nodeName !== node.nodeName) twin.replaceWith(node);
    else if (node.nodeType === Node.TEXT_NODE) twin.data === node.data || (twin.data = node.data);
    else if (patchable.has(twin) && patchable.has(node)) patch(twin, node);
    else twin.replaceWith(node);
  });
}

function patch(shown, fresh) {
  const chosen = fresh.value;
  for (const name of shown.getAttributeNames()) if (!fresh.hasAttribute(name)) shown.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (name === "style") shown.style.cssText = value;
    else if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
  for (const name of [...patchable.get(shown), ...patchable.get(fresh)]) shown[name] = fresh[name];
  patchable.set(shown, patchable.get(fresh));
  // Charts and tables draw their own content.
  if (shown.show) shown.show(fresh.content);
  else patchChildren(shown, fresh);
  // What the viewer is typing stays, also while another window has the focus.
  const isField = shown.matches("select") || (shown.matches("input") && shown !== document.activeElement);
  if (isField && shown.value !== chosen) shown.value = chosen;
}

function pathTo(node, root) {
  return node === root ? [] : [...pathTo(node.parentElement, root), [...node.parentElement.children].indexOf(node)];
}

function passFocus(old, successor) {
  if (successor?.nodeName !== old.nodeName) return;
  successor.focus({ preventScroll: true });
  if (old.selectionStart == null || successor.selectionStart == null) return;
  if (successor.defaultValue === old.defaultValue) successor.value = old.value;
  successor.setSelectionRange(old.selectionStart, old.selectionEnd);
}
