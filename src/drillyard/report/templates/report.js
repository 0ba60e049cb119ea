"use strict";
// The task table and the episode browser. A run's text only ever becomes a text node.
const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const heldOut = data.sets.filter((set) => set.kind === "held out");
const CHANGES = ["newly solved", "no longer solved", "solved in both", "solved in neither", "higher reward", "lower reward", "same reward", "excluded"];
const TONES = { solved: "better", "newly solved": "better", "no longer solved": "worse", excluded: "worse" };
const FOLDED = ["system", "tools"];
const PAGE = 8;
const reported = data.tasks.some(({ stages }) => stages.some((means) => means?.length > 1));

function make(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value !== false) node.setAttribute(name, value);
  }
  node.append(...children);
  return node;
}

const count = (number) => number.toLocaleString("en");
const figure = (value) => (value == null ? "-" : value.toFixed(3));
const pill = (text) => make("span", { class: `pill ${TONES[text] ?? ""}` }, text);
const title = (set) => `${set.stage}, ${set.kind === "teacher" ? "the teacher's demonstrations" : set.kind}`;
const episodeOf = (set, task) => set.episodes.find((episode) => episode.task === task);

// Buttons that each pick one kind of item, with how many there are. `show` gets the items of the chosen kind.
function chips(place, items, kinds, kindsOf, show) {
  const chosen = place.dataset.chosen ?? "all";
  const of = (kind) => items.filter((item) => kind === "all" || kindsOf(item).includes(kind));
  const button = (kind) => {
    const click = () => {
      place.dataset.chosen = kind;
      chips(place, items, kinds, kindsOf, show);
      place.querySelector("[aria-pressed=true]").focus();
    };
    return make("button", { "aria-pressed": String(kind === chosen), click }, `${kind} ${count(of(kind).length)}`);
  };
  place.replaceChildren(...["all", ...kinds].filter((kind) => kind === chosen || of(kind).length).map(button));
  show(of(chosen));
}

// A table, a page at a time. Each row is {cells, open}; one with `open` can be clicked.
function table(place, headings, rows, note, start = 0) {
  const line = ({ cells, open }) => {
    const click = ({ currentTarget }) => {
      document.querySelector("[aria-current]")?.removeAttribute("aria-current");
      currentTarget.setAttribute("aria-current", "true");
      open();
      const reader = place.nextElementSibling;
      if (reader.getBoundingClientRect().top > innerHeight / 2) reader.scrollIntoView({ block: "start" });
    };
    const keydown = (event) => event.key === "Enter" && click(event);
    return make("tr", open ? { tabindex: 0, click, keydown } : {}, ...cells.map((cell) => make("td", {}, cell)));
  };
  const turn = (label, to) => {
    const stuck = to < 0 || to >= rows.length; // Not `disabled`, which cannot hold the focus.
    const click = () => {
      if (stuck) return;
      table(place, headings, rows, note, to);
      place.querySelector(`[name=${label}]`).focus();
    };
    return make("button", { name: label, "aria-disabled": String(stuck), click }, label);
  };
  const shown = rows.slice(start, start + PAGE);
  const where = rows.length ? `${start + 1} to ${start + shown.length} of ${count(rows.length)}.` : "None.";
  place.replaceChildren(
    make("table", {}, make("tr", {}, ...headings.map((text) => make("th", {}, text))), ...shown.map(line)),
    make("div", { class: "pager" }, turn("Previous", start - PAGE), turn("Next", start + PAGE), `${where} ${note}`),
  );
}

function transcript(set, episode) {
  const message = ([speaker, number]) => {
    const picture = (piece) => data.images[piece.match(/^<image:([0-9a-f]{20})>$/)?.[1]];
    const pieces = data.texts[number].split(/(<image:[0-9a-f]{20}>)/);
    const text = make("pre", {}, ...pieces.map((p) => (picture(p) ? make("img", { src: picture(p), alt: p }) : p)));
    const attributes = { class: "message", "data-speaker": speaker };
    if (FOLDED.includes(speaker)) return make("details", attributes, make("summary", { class: "folded" }, speaker), text);
    return make("div", attributes, make("span", {}, speaker), text);
  };
  const parts = episode.parts.map(([name, value]) => `${name} ${figure(value)}`).join(", ");
  return make(
    "article",
    { class: "card" },
    make("h3", {}, title(set), episode.step ? `, step ${episode.step} ` : " ", pill(episode.endings.join(", "))),
    make("p", { class: "aside" }, `${episode.task}: reward ${figure(episode.reward)}${parts && ` (${parts})`}`),
    ...episode.messages.map(message),
  );
}

// One held-out task as two stages played it, the earlier on the left.
function compare(place, task, ...sets) {
  const both = heldOut.filter((set) => sets.includes(set) && episodeOf(set, task));
  place.replaceChildren(...both.map((set) => transcript(set, episodeOf(set, task))));
}

function read(set, episode) {
  if (!heldOut.includes(set)) return $("reader").replaceChildren(transcript(set, episode));
  const before = heldOut[$("before").value];
  compare($("reader"), episode.task, set, set === before ? heldOut[$("after").value] : before);
}

function showTasks() {
  const [first, second] = [$("before").value, $("after").value];
  const tasks = data.tasks.map(({ task, difficulty, stages }) => {
    const [before, after] = [stages[first], stages[second]];
    if (!before || !after) return { task, difficulty, before, after, change: "excluded", gain: null };
    const [was, is] = [before[1] > 0.5, after[1] > 0.5];
    const gain = after[0] - before[0];
    const byReward = gain > 0 ? 4 : gain < 0 ? 5 : 6;
    const change = CHANGES[!reported ? byReward : was === is ? (is ? 2 : 3) : is ? 0 : 1];
    return { task, difficulty, before, after, change, gain };
  });
  $("task-reader").replaceChildren();
  tasks.sort((one, other) => Math.abs(other.gain) - Math.abs(one.gain));
  const row = ({ task, difficulty, before, after, change, gain }) => ({
    cells: [task, pill(change), figure(before?.[0]), figure(after?.[0]), (gain > 0 ? "+" : "") + figure(gain), difficulty],
    open: episodeOf(heldOut[second], task) && (() => compare($("task-reader"), task, heldOut[first], heldOut[second])),
  });
  const total = Number($("tasks").dataset.count);
  const note = total > tasks.length ? `These are ${count(tasks.length)} of the ${count(total)} tasks.` : "";
  const headings = ["Task", "Change", "Reward before", "After", "Gain", "Difficulty"];
  chips($("changes"), tasks, CHANGES, (task) => [task.change], (found) => {
    table($("task-list"), headings, found.map(row), `${note} Choose a blue one to read it before and after.`);
  });
}

function showEpisodes() {
  const set = data.sets[$("source").value];
  const words = $("search").value.toLowerCase().split(/\s+/);
  const matches = set.episodes.filter(({ task, messages }) => {
    const text = [task, ...messages.map(([, number]) => data.texts[number])].join(" ").toLowerCase();
    return words.every((word) => text.includes(word));
  });
  const row = (episode) => ({
    cells: [episode.task, pill(episode.ending), figure(episode.reward), episode.turns, ...(episode.step ? [episode.step] : [])],
    open: () => read(set, episode),
  });
  const headings = ["Task", "Outcome", "Reward", "Turns", ...(heldOut.includes(set) ? [] : ["Step"])];
  const kept = `This page holds ${count(set.episodes.length)} of the ${count(set.total)} episodes, with rare outcomes favoured.`;
  chips($("endings"), matches, data.endings, (episode) => episode.endings, (found) => {
    table($("episode-list"), headings, found.map(row), set.total > set.episodes.length ? kept : "");
    if (found.length) read(set, found[0]);
    else $("reader").replaceChildren();
  });
}

// The step and its values, under the pointer or by the arrow keys.
function addReadout(plot) {
  const readings = JSON.parse(plot.dataset.readings);
  const [cursor, output] = [make("i", { class: "cursor", hidden: "" }), make("output", { class: "reading" })];
  const box = () => plot.firstElementChild.getBoundingClientRect();
  let at = 0;
  const show = (index) => {
    at = Math.max(0, Math.min(index, readings.length - 1));
    output.textContent = readings.filter(([x]) => x === readings[at][0]).map(([, text]) => text).join("; ");
    cursor.hidden = false;
    cursor.style.left = `${box().left - plot.getBoundingClientRect().left + readings[at][0] * box().width}px`;
  };
  const point = ({ clientX }) => {
    const gaps = readings.map(([x]) => Math.abs(x - (clientX - box().left) / box().width));
    show(gaps.indexOf(Math.min(...gaps)));
  };
  plot.addEventListener("pointermove", point);
  plot.addEventListener("pointerdown", point); // A tap moves no pointer.
  plot.addEventListener("focus", () => show(at));
  plot.addEventListener("keydown", (event) => {
    const to = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: Infinity }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    show(to);
  });
  plot.tabIndex = 0;
  plot.append(cursor);
  plot.after(output);
}

function offer(select, labels, chosen, change) {
  select.append(...labels.map((label, value) => make("option", { value }, label)));
  select.value = chosen;
  select.addEventListener("change", change);
}

const stages = heldOut.map((set) => set.stage);
const controls = () => ["before", "after", "source", "search"].map((id) => $(id).value).join();
let drawn;
const showBoth = () => {
  drawn = controls();
  if (!$("tasks").hidden) showTasks();
  if (!$("episodes").hidden) showEpisodes();
};
offer($("before"), stages, 0, showBoth);
offer($("after"), stages, stages.length - 1, showBoth);
offer($("source"), data.sets.map(title), (heldOut.length || data.sets.length) - 1, showEpisodes);
$("search").addEventListener("input", showEpisodes);
$("tasks").hidden = heldOut.length < 2;
$("episodes").hidden = !data.sets.length;
document.querySelectorAll(".plot").forEach(addReadout);
showBoth();
addEventListener("pageshow", () => setTimeout(() => drawn !== controls() && showBoth())); // Back may restore them.
