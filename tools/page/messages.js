// How a message looks.

import { actionButton, element, fitHeight, submitOnEnter, updateChildren } from "./dom.js";
import { renderMarkdown } from "./markdown.js";

const ENDINGS = { stopped: "Stopped", length: "Cut off at the end of the context" };

function figuresOf({ speed, usage, finish }) {
  const rate = speed && `${usage ? "" : "≈ "}${speed.toFixed(1)} tokens/s`;
  const count = usage && `${usage.completion_tokens.toLocaleString()} tokens`;
  return [rate, count, ENDINGS[finish]].filter(Boolean).join(" · ");
}

// Brings a reply's view up to date, and keeps its reasoning folded or open as it is.
export function updateReply(view, reply, isStreaming) {
  const [reasoning, content, error, tools] = view.children;
  view.ariaBusy = String(isStreaming);
  reasoning.hidden = !reply.reasoning;
  reasoning.firstChild.textContent = isStreaming && !reply.content ? "Reasoning…" : "Reasoning";
  // Rendering it unseen for every frame would take a core from the model.
  if (reasoning.open || !isStreaming) {
    updateChildren(reasoning.lastChild, renderMarkdown(reply.reasoning ?? ""));
  }
  updateChildren(content, renderMarkdown(reply.content));
  error.textContent = reply.error ?? "";
  tools.lastChild.textContent = figuresOf(reply);
}

function replyView(reply) {
  const view = element("article", { className: "reply", ariaLabel: "Reply" }, [
    element("details", {}, [element("summary"), element("div", { className: "markdown" })]),
    element("div", { className: "content markdown" }),
    element("p", { className: "error" }),
    element("div", { className: "tools" }, [
      actionButton("Copy", "copy"),
      actionButton("Regenerate", "regenerate"),
      element("span", { className: "figures" }),
    ]),
  ]);
  updateReply(view, reply, false);
  return view;
}

function questionView(question) {
  const tools = [actionButton("Copy", "copy"), actionButton("Edit", "edit")];
  return element("article", { className: "question", ariaLabel: "Your message" }, [
    element("div", { className: "content" }, [question.content]),
    element("div", { className: "tools" }, tools),
  ]);
}

export function messageView(message) {
  return message.role === "user" ? questionView(message) : replyView(message);
}

// Puts a form in the place of a question, until it is sent or given up.
export function editQuestion(view, text, onSend) {
  const field = element("textarea", { value: text, rows: 1, ariaLabel: "Edited message" });
  const cancel = element("button", { type: "button", className: "outlined" }, ["Cancel"]);
  const send = element("button", { className: "primary" }, ["Send"]);
  const form = element("form", { className: "editor" }, [
    field,
    element("div", { className: "buttons" }, [cancel, send]),
  ]);
  cancel.addEventListener("click", () => {
    form.replaceWith(view);
    view.querySelector("[data-action=edit]").focus();
  });
  form.addEventListener("keydown", (event) => event.key === "Escape" && cancel.click());
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (field.value.trim()) onSend(field.value);
  });
  field.addEventListener("input", () => fitHeight(field));
  submitOnEnter(field);
  view.replaceWith(form);
  fitHeight(field);
  field.focus();
}
