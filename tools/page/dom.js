// Builds elements. Strings become text nodes, and nothing on this page is ever parsed as HTML.

export function element(tag, properties = {}, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

// A click on it is handled further up, by the name of its action.
export function actionButton(label, action, properties = {}) {
  const button = element("button", { type: "button", ...properties }, [label]);
  button.dataset.action = action;
  return button;
}

// Changes only what differs, so that a growing text keeps its selection, focus and scrolling.
export function updateChildren(parent, children) {
  const old = [...parent.childNodes];
  children.forEach((child, i) => {
    if (!old[i]) parent.append(child);
    else if (!old[i].isEqualNode(child)) updateNode(old[i], child);
  });
  old.slice(children.length).forEach((child) => child.remove());
}

function updateNode(old, fresh) {
  if (old instanceof Text && fresh instanceof Text && fresh.data.startsWith(old.data)) {
    old.appendData(fresh.data.slice(old.length));
  } else if (old.cloneNode().isEqualNode(fresh.cloneNode())) {
    updateChildren(old, [...fresh.childNodes]);
  } else {
    old.replaceWith(fresh);
  }
}

// Enter submits and Shift+Enter starts a line, but for on-screen keyboards, which have no Shift+Enter.
export function submitOnEnter(field) {
  field.addEventListener("keydown", (event) => {
    const submits = event.ctrlKey || event.metaKey || !matchMedia("(pointer: coarse)").matches;
    if (event.key === "Enter" && submits && !event.shiftKey && !event.isComposing) {
      event.preventDefault();
      field.form.requestSubmit();
    }
  });
}

export function fitHeight(field) {
  field.style.height = "auto";
  field.style.height = `${field.scrollHeight}px`;
}

// Over plain HTTP, only pages from this machine have navigator.clipboard.
export async function copyText(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  const supply = (event) => {
    event.preventDefault();
    event.clipboardData.setData("text/plain", text);
  };
  document.addEventListener("copy", supply, { once: true });
  if (!document.execCommand("copy")) {
    document.removeEventListener("copy", supply);
    throw new Error("the browser does not allow it");
  }
}
