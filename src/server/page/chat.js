// A chat through /v1/chat/completions. The conversation lives in this tab alone.

import { Attachments, picture } from "./attachments.js";
import { element, markdown } from "./markdown.js";

/** @typedef {{role: string, content: string | object[], reasoning_content?: string}} Message */

// Events come in bursts, so a shorter answer would show the speed at which they were parsed.
const LEAST_TIMED_SECONDS = 0.05;

const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((node) => [node.id, node]));
/** @type {Message[]} */
let messages = [];
/** @type {AbortController | null} */
let running = null;
const attachments = new Attachments(ui, report);

/** @type {(text: string) => void} */
function report(text) {
  ui.problem.textContent = text;
  ui.problem.hidden = !text;
}

/** @type {(path: string, options?: RequestInit) => Promise<Response>} */
async function call(path, options = {}) {
  const response = await fetch(path, { ...options, headers: ui.key.value ? { "x-api-key": ui.key.value } : {} });
  if (response.status === 401) ui.key.hidden = false;
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw Object.assign(new Error(body?.error?.message ?? response.statusText), { status: response.status });
}

async function listModels() {
  try {
    const { data } = await (await call("v1/models")).json();
    ui.model.replaceChildren(...data.map(({ id }) => new Option(id)));
    report("");
  } catch (error) {
    report(error.status === 401 ? "Enter the server's API key above." : error.message);
    if (error.status === 503) setTimeout(listModels, 1000);
  }
}

/** @type {(response: Response) => AsyncGenerator<any>} */
async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part; !(part = await reader.read()).done; ) {
    const lines = (rest + part.value).split("\n\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith(":")) continue; // a sign of life
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The connection ended before the answer did.");
}

/** Shows a message that grows, at most once a frame. */
class AnswerView {
  /** @param {Message} message */
  constructor(message) {
    this.message = message;
    this.thoughts = element("div");
    this.reasoning = Object.assign(element("details", element("summary", "Reasoning"), this.thoughts), { hidden: true });
    this.answer = element("div");
    this.footer = element("small");
    this.node = Object.assign(element("article", this.reasoning, this.answer, this.footer), { className: "assistant" });
    this.tokens = 0;
  }

  countToken() {
    this.lastTime = performance.now();
    if (++this.tokens === 1) this.firstTime = this.lastTime;
    this.frame ||= requestAnimationFrame(() => this.draw());
  }

  /** @param {string} ending */
  draw(ending = "") {
    cancelAnimationFrame(this.frame);
    this.frame = 0;
    const follows = ui.turns.scrollHeight - ui.turns.scrollTop - ui.turns.clientHeight < 48;
    this.reasoning.hidden = !this.message.reasoning_content;
    this.thoughts.textContent = this.message.reasoning_content;
    this.answer.replaceChildren(markdown(this.message.content));
    const seconds = (this.lastTime - this.firstTime) / 1000;
    const speed = seconds >= LEAST_TIMED_SECONDS ? `${((this.tokens - 1) / seconds).toFixed(1)} tokens/s` : "";
    this.footer.textContent = [`${this.tokens} tokens`, speed, ending].filter(Boolean).join(" · ");
    if (follows) ui.turns.scrollTop = ui.turns.scrollHeight;
  }
}

/** @type {(controller: AbortController | null) => void} */
function setRunning(controller) {
  running = controller;
  ui.send.hidden = ui.clear.disabled = Boolean(running);
  ui.stop.hidden = !running;
}

/** @type {(text: string, images: string[]) => Promise<void>} */
async function ask(text, images) {
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  const question = { role: "user", content: parts.length > 0 ? [...parts, { type: "text", text }] : text };
  const answer = { role: "assistant", content: "", reasoning_content: "" };
  const bubble = Object.assign(element("article", ...images.map(picture), text), { className: "user" });
  const view = new AnswerView(answer);
  ui.turns.append(bubble, view.node);
  ui.turns.scrollTop = ui.turns.scrollHeight;
  report("");
  setRunning(new AbortController());
  let ending = "";
  try {
    const body = JSON.stringify({ model: ui.model.value, messages: [...messages, question], stream: true });
    for await (const event of events(await call("v1/chat/completions", { method: "POST", body, signal: running.signal }))) {
      const { delta, finish_reason } = event.choices[0];
      answer.content += delta.content ?? "";
      answer.reasoning_content += delta.reasoning_content ?? "";
      if (finish_reason === "length") ending = "cut off";
      view.countToken();
    }
  } catch (error) {
    ending = "stopped";
    if (error.name !== "AbortError") report(error.message);
  }
  setRunning(null);
  view.draw(ending);
  if (view.tokens > 0) return void messages.push(question, answer);
  // With no answer, the question goes back to where it was typed.
  bubble.remove();
  view.node.remove();
  ui.question.value = [text, ui.question.value].filter(Boolean).join("\n");
  for (const url of images) attachments.add(url);
}

ui.ask.onsubmit = (event) => {
  event.preventDefault();
  const text = ui.question.value;
  if (running || (!text.trim() && attachments.isEmpty())) return;
  ui.question.value = "";
  ask(text, attachments.take());
};
ui.question.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  ui.ask.requestSubmit();
};
ui.stop.onclick = () => running?.abort();
ui.clear.onclick = () => {
  messages = [];
  ui.turns.replaceChildren();
  report("");
};
ui.key.onchange = listModels;
listModels();
