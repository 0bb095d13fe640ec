// Settings and conversations, in the browser's localStorage. Every key holds the version of its
// format, and keys of other versions are left alone. Each conversation has a key of its own, so that
// two tabs don't overwrite each other's.
//
//   settings:      {key, system, temperature}, all strings
//   conversation:  {id, updated, messages}
//   message:       {role, content}, and for a reply {reasoning, finish, error, speed, usage}

const SETTINGS = "hexpert.v1.settings";
const CONVERSATION = "hexpert.v1.conversation.";

// A browser may forbid storage. The page then works without, and says so when it tries to write.
function attempt(read, fallback) {
  try {
    return read() ?? fallback;
  } catch {
    return fallback;
  }
}

const load = (key) => attempt(() => JSON.parse(localStorage.getItem(key)), null);

export function loadSettings() {
  return { key: "", system: "", temperature: "", ...load(SETTINGS) };
}

export function saveSettings(settings) {
  localStorage.setItem(SETTINGS, JSON.stringify(settings));
}

export function newConversation() {
  const id = Date.now().toString(36) + Math.random().toString(36).slice(2, 8);
  return { id, updated: 0, messages: [] };
}

export function loadConversation(id) {
  const stored = load(CONVERSATION + id);
  const isMessage = (message) => typeof message?.content === "string";
  return Array.isArray(stored?.messages) && stored.messages.every(isMessage) ? stored : null;
}

// The latest comes first.
export function listConversations() {
  return attempt(() => Object.keys(localStorage), [])
    .filter((key) => key.startsWith(CONVERSATION))
    .map((key) => loadConversation(key.slice(CONVERSATION.length)))
    .filter((conversation) => conversation?.messages.length > 0)
    .sort((a, b) => b.updated - a.updated);
}

export function saveConversation(conversation) {
  conversation.updated = Date.now();
  localStorage.setItem(CONVERSATION + conversation.id, JSON.stringify(conversation));
}

export function deleteConversation(id) {
  localStorage.removeItem(CONVERSATION + id);
}
