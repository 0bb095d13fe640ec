// The page is a client of Chat Completions like any other. Its URLs are relative, so that it also
// works under a proxy's path.

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function request(path, key, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(path, { ...options, headers });
  if (!response.ok) {
    const body = await response.json().catch(() => null);
    const message = body?.error?.message ?? `The server answered with status ${response.status}.`;
    throw new ApiError(message, response.status);
  }
  return response;
}

export async function describeModel(key) {
  const { data } = await (await request("v1/models", key)).json();
  return { name: data[0].id, context: data[0].max_model_len };
}

async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    yield* lines;
  }
}

function bodyOf(messages, settings) {
  const turns = messages
    .filter((message) => message.content)
    .map(({ role, content, reasoning }) => ({ role, content, reasoning_content: reasoning }));
  return JSON.stringify({
    messages: settings.system ? [{ role: "system", content: settings.system }, ...turns] : turns,
    temperature: settings.temperature === "" ? undefined : Number(settings.temperature),
    stream: true,
    stream_options: { include_usage: true },
  });
}

// Yields the chunks of a reply.
export async function* streamReply(messages, settings, signal) {
  const options = { method: "POST", body: bodyOf(messages, settings), signal };
  for await (const line of linesOf(await request("v1/chat/completions", settings.key, options))) {
    if (line === "data: [DONE]") return;
    if (!line.startsWith("data: ")) continue;
    const chunk = JSON.parse(line.slice("data: ".length));
    if (chunk.error) throw new ApiError(chunk.error.message);
    yield chunk;
  }
  throw new ApiError("The connection closed before the reply had ended.");
}
