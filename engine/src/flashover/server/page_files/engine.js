"use strict";
// The view of the engine, and the key.

const COLOURS = ["#4c78c9", "#b565c4", "#2aa5a0", "#5aa850", "#d9594c", "#dba428", "#8c8880", "#e07b39"];
const PLOTTED = 300; // seconds

let engine = { status: "connecting" }; // the latest of /status, or only why there is none
let samples = []; // each poll's time, counts and rates

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

const percent = (part, whole) => (whole ? `${Math.round((100 * part) / whole)}%` : "\u2013");
const sum = (parts) => Object.values(parts).reduce((a, b) => a + b, 0);

function bar(parts, whole, spell) {
  const strip = make("div", "bar");
  const legend = make("div", "legend");
  Object.entries(parts).forEach(([name, amount], index) => {
    const [slice, swatch] = [make("span"), make("i")];
    slice.style.width = `${(100 * amount) / whole}%`;
    slice.style.background = swatch.style.background = COLOURS[index % COLOURS.length];
    strip.append(slice);
    if (amount) legend.append(make("span", "", swatch, `${name} ${spell(amount)}`));
  });
  return make("div", "", strip, legend);
}

// A prompt's tokens are counted when their step ends, which may be many polls after it began. So they are divided by the
// time that they took, and the rate stands until the next step has ended.
function readingRate(now, last, reading) {
  if (now.read === last.read) return reading ? last.reading : 0;
  return (now.read - last.read) / Math.max(now.time - last.time, now.spent - last.spent);
}

function plot(name) {
  const top = Math.max(1, ...samples.map((each) => each[name]));
  const end = samples.at(-1).time;
  const points = samples.map((each) => `${(PLOTTED + each.time - end).toFixed(1)},${(29 - (28 * each[name]) / top).toFixed(1)}`);
  $(name).setAttribute("points", points.join(" "));
  $(`${name}-top`).textContent = top > 1 ? `up to ${Math.round(top).toLocaleString()} tokens/s` : "";
}

function showTraffic({ load, limits, generated_tokens: written }) {
  const now = { time: Date.now() / 1000, written, read: load.read_tokens, spent: load.read_seconds, writing: 0, reading: 0 };
  const last = samples.at(-1);
  if (last && now.time > last.time && now.written >= last.written && now.read >= last.read) {
    now.writing = (now.written - last.written) / (now.time - last.time);
    now.reading = readingRate(now, last, load.reading);
    for (const each of samples) if (each.time > now.time - (now.spent - last.spent)) each.reading ||= now.reading;
  }
  samples = [...samples.filter((each) => each.time > now.time - PLOTTED), now];
  ["writing", "reading"].forEach(plot);
  const figures = {
    "tokens/s written": Math.round(now.writing).toLocaleString(),
    "tokens/s read": load.reading && !now.reading ? "\u2026" : Math.round(now.reading).toLocaleString(),
    "running, waiting": `${load.running}, ${load.waiting}`,
    "pages in use": percent(load.pages_used, limits.pages),
    "cache hits": percent(load.cached_tokens, load.prompt_tokens),
    "drafts accepted": percent(load.accepted, load.drafted),
  };
  const entries = Object.entries(figures).map(([name, value]) => make("div", "", make("dt", "", name), make("dd", "", value)));
  $("figures").replaceChildren(...entries);
}

function showPlan({ plan, ple_fetches: fetches, expert_use: use }) {
  const stages = plan.stages.map((stage, index) => {
    const [first, final] = [stage.first_layer, stage.first_layer + stage.layers - 1];
    const layers = first === final ? `layer ${first}` : `layers ${first}\u2013${final}`;
    const cards = `${stage.ranks.length} \u00d7 ${stage.card}, ${stage.dtype}`;
    const used = make("div", "note", `${size(stage.peak_memory)} of ${size(stage.card_memory)} planned on each`);
    return make("div", "", `Stage ${index}: ${layers} on ${cards}`, used, bar(stage.memory, stage.card_memory, size));
  });
  $("stages").replaceChildren(...stages);
  const each = `${((1000 * fetches.seconds) / fetches.count).toFixed(2)} ms a step`;
  const fetched = fetches.count ? `${fetches.rows.toLocaleString()} rows read from files, ${each}` : "";
  $("tiers").replaceChildren(bar(plan.ple, sum(plan.ple), size), make("div", "note", fetched));
  const { total, device, pinned, file } = plan.experts;
  const hits = use.choices ? `${percent(use.choices - use.misses, use.choices)} of lookups found their expert on a card` : "";
  const homes = pinned + file ? [bar({ pinned, file }, total, size)] : [];
  $("experts").replaceChildren(bar({ device }, total, size), ...homes, make("div", "note", hits));
}

function showBoot(status) {
  const loading = status.boot_seconds === undefined;
  $("progress").hidden = !loading;
  if (status.total) $("progress").value = status.done / status.total;
  else $("progress").removeAttribute("value");
  const counted = status.total ? `, ${status.done} of ${status.total}` : "";
  const line = loading ? status.phase + counted : `${status.boot_seconds.toFixed(1)} s, ${status.warm ? "warm" : "cold"}`;
  const phases = Object.fromEntries(Object.entries(status.phases).filter(([, seconds]) => seconds >= 0.05));
  $("boot").replaceChildren(line, bar(phases, sum(phases), (seconds) => `${seconds.toFixed(1)} s`));
}

async function askStatus() {
  try {
    const response = await call("status", { signal: AbortSignal.timeout(10000) });
    if (response.status === 401) return { status: "locked" };
    if (response.ok) return await response.json();
  } catch {}
  return { status: "unreachable" };
}

async function refresh() {
  const asked = key;
  const status = await askStatus();
  if (asked !== key) return;
  engine = status;
  $("state").textContent = $("state").className = status.status;
  $("unlock").hidden = status.status !== "locked";
  $("wrong").hidden = !key;
  $("model").textContent = status.model ?? "";
  $("failure").textContent = status.status === "unreachable" ? "The server does not answer." : (status.error ?? "");
  $("failure").hidden = !$("failure").textContent;
  const live = status.status !== "failed";
  $("traffic").hidden = !(live && status.load);
  $("memory").hidden = $("routed").hidden = $("table").hidden = !(live && status.plan);
  $("start").hidden = !status.phases;
  if ($("traffic").hidden) samples = [];
  else showTraffic(status);
  if (status.plan) showPlan(status);
  if (status.phases) showBoot(status);
  dispatchEvent(new Event("engine"));
}

$("unlock").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", (key = $("key").value.trim()));
  refresh();
};

(async function poll() {
  try {
    await refresh();
  } finally {
    setTimeout(poll, 1000);
  }
})();
