// The page's state, and what each button and key does.

import { ApiError, describeModel, streamReply } from "./api.js";
import { actionButton, copyText, element, fitHeight, submitOnEnter } from "./dom.js";
import { editQuestion, messageView, updateReply } from "./messages.js";
import * as storage from "./storage.js";

const BURST_MS = 20;

const byId = (id) => document.getElementById(id);
const input = byId("input");
const scroller = byId("scroller");
const settingsForm = byId("settings").querySelector("form");

let settings = storage.loadSettings();
let conversation = storage.newConversation();
let model = null;
let running = null; // {reply, controller, replaced}, while a reply streams into the open conversation

function notify(text) {
  byId("notice").textContent = text;
}

function keep(write) {
  try {
    write();
  } catch {
    notify("This could not be saved: the browser's storage is full or turned off.");
  }
}

function explain(error) {
  if (error.status === 401) {
    openSettings(true);
    return "The server needs its API key, which goes in Settings.";
  }
  return error instanceof ApiError ? error.message : "The server can't be reached.";
}

// ---- Drawing ----

function titleOf({ messages }) {
  return [...messages[0].content.trim().slice(0, 200)].slice(0, 80).join("");
}

function drawSidebar() {
  const rows = storage.listConversations().map((each) => {
    const title = titleOf(each);
    const ariaCurrent = String(each.id === conversation.id);
    const remove = actionButton("×", "delete", { title: "Delete", ariaLabel: `Delete ${title}` });
    remove.value = each.id;
    return element("li", {}, [element("a", { href: `#${each.id}`, ariaCurrent }, [title]), remove]);
  });
  byId("conversations").replaceChildren(...rows);
}

// The server counts the tokens at the end of each reply.
function drawContext() {
  const used = conversation.messages.findLast((message) => message.usage)?.usage.total_tokens ?? 0;
  byId("context").hidden = !model;
  if (model) {
    Object.assign(byId("context-meter"), { max: model.context, value: used });
    byId("context-text").textContent =
      `${used.toLocaleString()} / ${model.context.toLocaleString()} tokens`;
  }
}

function drawControls() {
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
}

function drawConversation() {
  byId("messages").replaceChildren(...conversation.messages.map(messageView));
  scroller.scrollTop = scroller.scrollHeight;
  drawSidebar();
  drawContext();
  drawControls();
}

// It follows the text down, unless the reader has scrolled up.
function drawLastReply() {
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 24;
  updateReply(byId("messages").lastChild, conversation.messages.at(-1), Boolean(running));
  if (isAtEnd) scroller.scrollTop = scroller.scrollHeight;
}

function showSidebar(isShown) {
  document.body.classList.toggle("with-sidebar", isShown);
  byId("menu").ariaExpanded = String(isShown);
  document.querySelector("main").inert = isShown;
  if (isShown) byId("new-chat").focus();
}

// A phone's keyboard would cover the reply.
function focusInput() {
  if (!matchMedia("(pointer: coarse)").matches) input.focus();
}

// ---- Replies ----

// The speed leaves out the wait for the first token, unless the reply came all at once. Until the
// usage comes, a chunk counts as one token.
async function receive(reply, chunks) {
  const asked = performance.now();
  let first = 0;
  let count = 0;
  let frame = 0;
  for await (const { choices, usage } of chunks) {
    const { content = "", reasoning_content: reasoning = "" } = choices[0]?.delta ?? {};
    const now = performance.now();
    reply.content += content;
    reply.reasoning += reasoning;
    reply.finish ??= choices[0]?.finish_reason;
    reply.usage = usage;
    if ((content || reasoning) && count++ === 0) first = now;
    const tokens = usage?.completion_tokens ?? count;
    if (count > 1 && now - first > BURST_MS) reply.speed = (1000 * (tokens - 1)) / (now - first);
    else if (usage) reply.speed = (1000 * tokens) / (now - asked);
    frame ||= requestAnimationFrame(() => {
      frame = 0;
      if (running?.reply === reply) drawLastReply();
    });
  }
}

function endReply() {
  const { reply, controller, replaced } = running;
  controller.abort();
  running = null;
  if (!reply.error) reply.finish ??= "stopped";
  if (replaced && !reply.content) {
    conversation.messages = replaced;
    notify(reply.error ?? "");
    drawConversation();
  }
  keep(() => storage.saveConversation(conversation));
  drawLastReply();
  drawContext();
  drawControls();
  byId("announcer").textContent = reply.error ?? reply.content;
}

function stop() {
  if (running) endReply();
}

// Makes `messages` the conversation, and adds the model's reply to them. The `replaced` messages, if
// any are given, come back if the reply ends without a text.
async function answer(messages, replaced) {
  stop();
  const reply = { role: "assistant", content: "", reasoning: "" };
  const controller = new AbortController();
  running = { reply, controller, replaced };
  conversation.messages = [...messages, reply];
  notify("");
  keep(() => storage.saveConversation(conversation));
  history.replaceState(null, "", `#${conversation.id}`);
  drawConversation();
  drawLastReply();
  focusInput();
  try {
    await receive(reply, streamReply(messages, settings, controller.signal));
  } catch (error) {
    if (!controller.signal.aborted) reply.error = explain(error);
  }
  if (running?.reply === reply) endReply();
  if (!model && !reply.error) connect();
}

function ask(content, earlier) {
  answer([...earlier, { role: "user", content }]);
}

// ---- Conversations and settings ----

// The open conversation is named in the URL, so that reloading and going back work.
function openConversation() {
  stop();
  conversation = storage.loadConversation(location.hash.slice(1)) ?? storage.newConversation();
  showSidebar(false);
  drawConversation();
  focusInput();
}

function startConversation() {
  if (location.hash) history.pushState(null, "", location.pathname);
  openConversation();
}

function deleteConversation(id) {
  if (!confirm("Delete this conversation?")) return;
  if (id === conversation.id) startConversation();
  storage.deleteConversation(id);
  drawSidebar();
}

function openSettings(lacksKey) {
  for (const [name, value] of Object.entries(settings)) settingsForm.elements[name].value = value;
  byId("key-notice").hidden = !lacksKey;
  if (!byId("settings").open) byId("settings").showModal();
}

async function connect() {
  try {
    model = await describeModel(settings.key);
    byId("model").textContent = model.name;
    document.title = `${model.name} · hexpert`;
    drawContext();
  } catch (error) {
    notify(explain(error));
  }
}

// ---- Events ----

async function copy(button, text) {
  try {
    await copyText(text);
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  } catch (error) {
    notify(`This could not be copied: ${error.message}`);
  }
}

// Editing and regenerating drop what follows, so they ask first unless that is only one reply.
function mayDropFrom(index) {
  return index >= conversation.messages.length || confirm("Drop the later messages?");
}

function act(button) {
  const view = button.closest("article");
  const index = [...byId("messages").children].indexOf(view);
  const text = conversation.messages[index]?.content;
  const earlier = conversation.messages.slice(0, index);
  const actions = {
    copy: () => copy(button, text),
    "copy-code": () => copy(button, button.closest("figure").querySelector("code").textContent),
    edit: () => editQuestion(view, text, (edited) => mayDropFrom(index + 2) && ask(edited, earlier)),
    regenerate: () => mayDropFrom(index + 1) && answer(earlier, text && conversation.messages),
    delete: () => deleteConversation(button.value),
  };
  actions[button.dataset.action]();
}

function onKey(event) {
  const isCommand = event.ctrlKey || event.metaKey;
  if (byId("settings").open || event.isComposing) return;
  if (event.key === "Escape" && document.querySelector("main").inert) {
    showSidebar(false);
    byId("menu").focus();
  } else if (event.key === "Escape" && !event.target.closest(".editor")) {
    stop();
    focusInput();
  } else if (event.key.toLowerCase() === "o" && isCommand && event.shiftKey) {
    event.preventDefault();
    startConversation();
  } else if (event.key === "ArrowUp" && event.target === input && !input.value) {
    event.preventDefault();
    [...document.querySelectorAll("[data-action=edit]")].at(-1)?.click();
  }
}

// Another tab may have saved something. A page that was left, and is gone back to, heard nothing of it.
function catchUp() {
  settings = storage.loadSettings();
  const stored = storage.loadConversation(conversation.id);
  if (!running && stored?.updated > conversation.updated) {
    conversation = stored;
    drawConversation();
  } else {
    drawSidebar();
  }
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (running || !input.value.trim()) return;
  ask(input.value, conversation.messages);
  input.value = "";
  fitHeight(input);
});
settingsForm.addEventListener("submit", () => {
  settings = Object.fromEntries(new FormData(settingsForm));
  notify("");
  keep(() => storage.saveSettings(settings));
  connect();
});
document.addEventListener("click", ({ target }) => {
  if (target.dataset.action) act(target);
  else if (target.matches("#backdrop, #conversations a")) showSidebar(false);
});
document.addEventListener("keydown", onKey);
input.addEventListener("input", () => fitHeight(input));
submitOnEnter(input);
byId("stop").addEventListener("click", () => {
  stop();
  focusInput();
});
byId("new-chat").addEventListener("click", startConversation);
byId("menu").addEventListener("click", () => showSidebar(true));
byId("open-settings").addEventListener("click", () => openSettings(false));
byId("close-settings").addEventListener("click", () => byId("settings").close());
addEventListener("hashchange", openConversation);
addEventListener("pagehide", stop);
addEventListener("pageshow", catchUp);
addEventListener("storage", catchUp);

byId("notice").classList.remove("unstarted");
notify("");
openConversation();
connect();
