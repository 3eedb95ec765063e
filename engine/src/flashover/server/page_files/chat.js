"use strict";
// The chat. A turn is plain data, which is drawn on the screen and kept for a reload.
// Its state is "open", "done", "stopped" or "failed", and only those that are done or stopped go to the model again.

const FIELDS = ["question", "system", "effort"];
const REDRAW = 80; // milliseconds between drawings of an answer that grows
const IMAGE_ROOM = 4_000_000; // characters of data URLs that are kept for a reload
const TIMED = 20; // milliseconds. Tokens that all arrive within less say nothing of the speed
const NOT_READY = {
  connecting: "The page is still connecting.",
  loading: "The model is still loading. Your message can be sent once it is ready.",
  locked: "Give the API key first.",
  draining: "The server is shutting down.",
  failed: "The server has failed.",
  unreachable: "The server does not answer. Your message can be sent once it is back.",
};
const LOST = "The connection to the server was lost.";

let turns = [];
let answering = null; // the open request's AbortController
let refused = false; // the last Enter sent nothing
const views = new WeakMap();

class Refusal extends Error {
  constructor({ message, code }, status) {
    super(message);
    this.full = code === "context_length_exceeded";
    this.heavy = status === 413;
  }
}

// A browser keeps only a few megabytes. Images get what the text leaves, the newest first, and the rest become null.
function save() {
  const fields = Object.fromEntries(FIELDS.map((name) => [name, $(name).value]));
  for (let room of [IMAGE_ROOM, 0]) {
    const kept = (urls = []) => urls.map((url) => (url && url.length <= room ? ((room -= url.length), url) : null));
    const state = { version: 1, fields, attached: kept(attached) };
    state.turns = turns.toReversed().map((turn) => ({ ...turn, images: kept(turn.images) })).reverse();
    try {
      return sessionStorage.setItem("chat", JSON.stringify(state));
    } catch {
      sessionStorage.removeItem("chat"); // it is too long to keep, and an older state would mislead
    }
  }
}

function restore() {
  const saved = JSON.parse(sessionStorage.getItem("chat"));
  if (saved?.version !== 1) return;
  for (const name of FIELDS) $(name).value = saved.fields[name];
  $("instructions").open = Boolean($("system").value);
  turns = saved.turns;
  setAttached(saved.attached ?? []);
  for (const turn of turns) if (turn.state === "open") interrupt(turn, "A reload stopped the answer.");
  turns.forEach(draw);
  scrollToEnd();
}

const scrollToEnd = () => ($("turns").scrollTop = $("turns").scrollHeight);
const obstacle = () => (answering ? "Wait for the answer, or stop it." : NOT_READY[engine.status]);

function showControls() {
  refused &&= Boolean(obstacle());
  $("hint").textContent = refused ? obstacle() : "";
  $("send").disabled = Boolean(obstacle());
  $("stop").disabled = !answering;
}

function canAsk() {
  refused = Boolean(obstacle());
  showControls();
  return !refused;
}

function draw(turn) {
  const log = $("turns");
  const following = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  if (!views.has(turn)) {
    const [thinking, answer, ending] = ["thinking", "answer", "ending"].map((name) => make("div", name));
    const details = Object.assign(make("details", "", make("summary", "", "Thinking"), thinking), { open: true });
    const root = log.appendChild(make("div", "", make("div", "user", ...(turn.images ?? []).map(thumbnail), turn.question), details, answer, ending));
    views.set(turn, { root, details, thinking, answer, ending });
  }
  const view = views.get(turn);
  view.root.className = `turn ${turn.state}`;
  view.details.hidden = !turn.thinking;
  if (turn.thinking.length > view.thinking.textContent.length) view.thinking.append(turn.thinking.slice(view.thinking.textContent.length));
  showMarkdown(view.answer, turn.answer);
  view.ending.replaceChildren(make("span", turn.state === "failed" ? "error" : "note", turn.note), ...offers(turn));
  if (following) scrollToEnd();
}

function offers(turn) {
  const again = turn.state === "failed" || (turn.state !== "open" && turn === turns.at(-1));
  const afresh = () => {
    newChat();
    if (turn.state !== "failed") return;
    $("question").value ||= turn.question;
    if (!attached.length) setAttached(turn.images ?? []);
  };
  return [again && button("Retry", () => retry(turn)), turn.full && button("Start a new chat", afresh)].filter(Boolean);
}

function fail(turn, reason) {
  Object.assign(turn, { state: "failed", note: `${reason} The model will not see this turn.` });
}

function interrupt(turn, reason) {
  if (turn.thinking || turn.answer) Object.assign(turn, { state: "stopped", note: reason });
  else fail(turn, reason);
}

function messagesFor(content) {
  const system = $("system").value.trim() ? [{ role: "system", content: $("system").value }] : [];
  const earlier = turns
    .filter(({ state }) => state === "done" || state === "stopped")
    .flatMap((turn) => [
      { role: "user", content: contentOf(turn) },
      { role: "assistant", content: turn.answer, reasoning: turn.thinking },
    ]);
  return [...system, ...earlier, { role: "user", content }];
}

async function* events(response) {
  if (!response.ok) {
    const body = await response.json().catch(() => null); // a proxy's error is no JSON
    throw new Refusal(body?.error ?? { message: `The server answered with status ${response.status}.` }, response.status);
  }
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Refusal({ message: LOST });
    const lines = (unread + value).split("\n");
    unread = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: {")) continue;
      const event = JSON.parse(line.slice(6));
      if (event.error) throw new Refusal(event.error);
      yield event;
    }
  }
}

function waitingNote(began) {
  const seconds = Math.floor((performance.now() - began) / 1000);
  const cause = engine.load?.waiting ? "The server has a queue" : "The model is reading the conversation";
  return `${cause}\u2026${seconds ? ` ${seconds} s` : ""}`;
}

async function receive(turn, body, signal) {
  const began = performance.now();
  let first, cut, drawn;
  const redraw = () => {
    if (!first) turn.note = waitingNote(began);
    const now = `${turn.note} ${turn.thinking.length} ${turn.answer.length}`;
    if (now !== drawn && !signal.aborted) draw(turn);
    drawn = now;
  };
  const timer = setInterval(redraw, REDRAW);
  try {
    redraw();
    scrollToEnd();
    for await (const { choices, usage } of events(await call("v1/chat/completions", { method: "POST", body, signal }))) {
      const { delta = {}, finish_reason: reason } = choices[0] ?? {};
      if (!first) [first, turn.note] = [performance.now(), ""];
      cut ||= reason === "length";
      turn.thinking += delta.reasoning ?? "";
      turn.answer += delta.content ?? "";
      if (!usage) continue;
      const count = usage.completion_tokens;
      const lasted = performance.now() - first;
      const speed = lasted < TIMED ? "" : ` ${Math.round((1000 * (count - 1)) / lasted)} a second,`;
      turn.note = `${count} tokens,${speed} the first after ${Math.round(first - began)} ms`;
      turn.full = usage.total_tokens >= engine.limits?.max_model_len;
      if (cut) turn.note += turn.full ? ". This chat has filled the model's context." : ". The answer reached the length limit.";
    }
  } finally {
    clearInterval(timer);
  }
}

async function ask(question, images) {
  const messages = messagesFor(contentOf({ question, images }));
  const options = { reasoning_effort: $("effort").value || null, stream: true, stream_options: { include_usage: true } };
  const turn = { question, images, thinking: "", answer: "", note: "", state: "open" };
  turns.push(turn);
  if (turns.length > 1) draw(turns.at(-2));
  answering = new AbortController();
  showControls();
  try {
    await receive(turn, JSON.stringify({ messages, ...options }), answering.signal);
    turn.state = "done";
  } catch (error) {
    turn.full = (error.full || error.heavy) && messages.some(({ role }) => role === "assistant");
    if (error.name === "AbortError") interrupt(turn, "Stopped.");
    else if (error.heavy) fail(turn, `This ${turn.full ? "chat" : "message"} and its images are more than the server takes in one request.`);
    else if (turn.full) fail(turn, "This chat has filled the model's context.");
    else if (error.full) fail(turn, "This message is longer than the model's context. Send a shorter one.");
    else fail(turn, error instanceof Refusal ? error.message : LOST);
  }
  answering = null;
  if (turns.includes(turn)) draw(turn);
  if (turn.state === "failed") scrollToEnd();
  showControls();
  save();
}

function retry(turn) {
  if (!canAsk()) return;
  views.get(turn).root.remove();
  turns = turns.filter((each) => each !== turn);
  ask(turn.question, turn.images);
}

function newChat() {
  answering?.abort();
  turns = [];
  $("turns").replaceChildren();
  $("question").focus();
  save();
}

$("ask").onsubmit = (event) => {
  event.preventDefault();
  const text = $("question").value.replace(/^\s*\n/, "").trimEnd(); // pasted code keeps its first indent
  if (!(text || attached.length) || !canAsk()) return;
  $("question").value = "";
  $("question").focus();
  ask(text, attached);
  setAttached([]);
};
$("question").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("ask").requestSubmit();
};
$("stop").onclick = () => answering?.abort();
$("clear").onclick = newChat;
addEventListener("engine", showControls);
addEventListener("pagehide", save);
addEventListener("visibilitychange", save); // a phone may drop a hidden tab without another word

restore();
