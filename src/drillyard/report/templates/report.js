"use strict";
// The task table and the episode browser. A run's text only ever becomes a text node.
const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const heldOut = data.sets.filter((set) => set.kind === "held out");
const CHANGES = ["newly solved", "no longer solved", "solved in both", "solved in neither", "excluded"];
const TONES = { solved: "better", "newly solved": "better", "no longer solved": "worse", excluded: "worse" };
const PAGE = 8;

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
function chips(place, items, kinds, kindOf, show) {
  const chosen = place.dataset.chosen ?? "all";
  const of = (kind) => items.filter((item) => kind === "all" || kindOf(item) === kind);
  const button = (kind) => {
    const click = () => {
      place.dataset.chosen = kind;
      chips(place, items, kinds, kindOf, show);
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
      $("reader").scrollIntoView({ block: "nearest" });
    };
    const keydown = (event) => event.key === "Enter" && click(event);
    return make("tr", open ? { tabindex: 0, click, keydown } : {}, ...cells.map((cell) => make("td", {}, cell)));
  };
  const turn = (label, to) => {
    const click = () => table(place, headings, rows, note, to);
    return make("button", { disabled: (to < 0 || to >= rows.length) && "", click }, label);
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
    const text = make("pre", {}, data.texts[number]);
    const attributes = { class: "message", "data-speaker": speaker };
    if (speaker === "system") return make("details", attributes, make("summary", { class: "folded" }, speaker), text);
    return make("div", attributes, make("span", {}, speaker), text);
  };
  const parts = episode.parts.map(([name, value]) => `${name} ${figure(value)}`).join(", ");
  return make(
    "article",
    { class: "card" },
    make("h3", {}, title(set), episode.step ? `, step ${episode.step} ` : " ", pill(episode.ending)),
    make("p", { class: "aside" }, `${episode.task}: reward ${figure(episode.reward)}${parts && ` (${parts})`}`),
    ...episode.messages.map(message),
  );
}

// One held-out task as two stages played it, the earlier on the left.
function compare(task, ...sets) {
  const both = heldOut.filter((set) => sets.includes(set) && episodeOf(set, task));
  $("reader").replaceChildren(...both.map((set) => transcript(set, episodeOf(set, task))));
}

function read(set, episode) {
  if (!heldOut.includes(set)) return $("reader").replaceChildren(transcript(set, episode));
  const before = heldOut[$("before").value];
  compare(episode.task, set, set === before ? heldOut[$("after").value] : before);
}

function showTasks() {
  const [first, second] = [$("before").value, $("after").value];
  const tasks = data.tasks.map(({ task, difficulty, stages }) => {
    const [before, after] = [stages[first], stages[second]];
    if (!before || !after) return { task, difficulty, before, after, change: "excluded", gain: null };
    const [was, is] = [before[1] > 0.5, after[1] > 0.5];
    const change = CHANGES[was === is ? (is ? 2 : 3) : is ? 0 : 1];
    return { task, difficulty, before, after, change, gain: after[0] - before[0] };
  });
  tasks.sort((one, other) => Math.abs(other.gain) - Math.abs(one.gain));
  const row = ({ task, difficulty, before, after, change, gain }) => ({
    cells: [task, pill(change), figure(before?.[0]), figure(after?.[0]), (gain > 0 ? "+" : "") + figure(gain), difficulty],
    open: episodeOf(heldOut[second], task) && (() => compare(task, heldOut[first], heldOut[second])),
  });
  const total = Number($("tasks").dataset.count);
  const note = total > tasks.length ? `These are ${count(tasks.length)} of the ${count(total)} tasks.` : "";
  const headings = ["Task", "Change", "Reward before", "After", "Gain", "Difficulty"];
  chips($("changes"), tasks, CHANGES, (task) => task.change, (found) => {
    table($("task-list"), headings, found.map(row), `${note} Choose a blue one to read it before and after.`);
  });
}

function showEpisodes() {
  const set = data.sets[$("source").value];
  const words = $("search").value.toLowerCase();
  const has = (text) => text.toLowerCase().includes(words);
  const matches = set.episodes.filter(({ task, messages }) => has(task) || messages.some(([, n]) => has(data.texts[n])));
  const row = (episode) => ({
    cells: [episode.task, pill(episode.ending), figure(episode.reward), episode.turns, ...(episode.step ? [episode.step] : [])],
    open: () => read(set, episode),
  });
  const headings = ["Task", "Outcome", "Reward", "Turns", ...(heldOut.includes(set) ? [] : ["Step"])];
  const kept = `This page holds ${count(set.episodes.length)} of the ${count(set.total)} episodes, with rare outcomes favoured.`;
  chips($("endings"), matches, data.endings, (episode) => episode.ending, (found) => {
    table($("episode-list"), headings, found.map(row), set.total > set.episodes.length ? kept : "");
    if (found.length) read(set, found[0]);
    else $("reader").replaceChildren();
  });
}

function offer(select, labels, chosen, change) {
  select.append(...labels.map((label, value) => make("option", { value }, label)));
  select.value = chosen;
  select.addEventListener("change", change);
}

const stages = heldOut.map((set) => set.stage);
const showBoth = () => {
  showTasks();
  showEpisodes();
};
offer($("before"), stages, 0, showBoth);
offer($("after"), stages, stages.length - 1, showBoth);
offer($("source"), data.sets.map(title), (heldOut.length || data.sets.length) - 1, showEpisodes);
$("search").addEventListener("input", showEpisodes);
$("tasks").hidden = heldOut.length < 2;
$("episodes").hidden = !data.sets.length;
if (!$("tasks").hidden) showTasks();
if (!$("episodes").hidden) showEpisodes();
