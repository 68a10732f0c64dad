// The page's three lists. Every clip is searched, but only a page of each list is drawn.
class List {
  constructor(id, pageSize, draw) {
    Object.assign(this, { section: document.getElementById(id), pageSize, draw });
    [this.drawn, this.more] = [".items", ".more"].map((name) => this.section.querySelector(name));
    this.more.addEventListener("click", () => this.drawMore());
  }

  show(items, total = items.length) {
    this.items = items;
    const [some, all] = [items.length, total].map((number) => number.toLocaleString("en"));
    this.section.querySelector("[role=status]").textContent = some === all ? all : `${some} of ${all}`;
    this.section.hidden = document.querySelector(`nav [href="#${this.section.id}"]`).hidden = total === 0;
    const old = this.drawn.querySelectorAll("video");
    this.drawn.replaceChildren();
    old.forEach(stopPreview);
    this.drawMore();
  }

  drawMore() {
    const done = this.drawn.children.length;
    this.drawn.append(...this.items.slice(done, done + this.pageSize).map(this.draw));
    this.more.hidden = this.drawn.children.length === this.items.length;
  }
}

const form = document.querySelector("#clips form");
const { words, status: statusMenu, video: videoMenu, order } = form.elements;
const [rejectAll, restoreAll, undo] = document.querySelector("#all").children;
const plain = (text) => text.normalize().toLowerCase();
const reasons = [...new Set([...clips.map((clip) => clip.rejected), data.byHand])].filter(Boolean);
const colourOf = (reason) => (reason ? `c${[6, 1, 3, 4, 7, 5, 0][reasons.indexOf(reason) % 7]}` : "c2");
const lacksCaption = (clip) => !reasonOf(clip) && !captionCell(captionsOf(clip)).length;
const STATUSES = new Map([
  ["All", () => true],
  ["Kept", (clip) => !reasonOf(clip)],
  ["Rejected", reasonOf],
  ...reasons.map((reason) => [`Rejected: ${reason}`, (clip) => reasonOf(clip) === reason]),
  ["Without a caption", lacksCaption],
  ["Changed here", (clip) => clip.place in changes],
]);

const wall = new List("clips", 48, (clip) => cardOf(clip, changed));
const copies = new List("copies", 3, (group) => element("div", { className: "wall" }, ...group.map((clip) => cardOf(clip, changed))));
const timelines = new List("timelines", 12, (own) => {
  const name = element("button", { type: "button", onclick: () => showVideo(own[0].video) }, videos[own[0].video].id);
  const spans = own.map((clip) => {
    const span = element("i", { clip, onclick: () => showVideo(clip.video, clip) });
    span.style.flexGrow = 1000 * clip.numbers.seconds;
    return refreshSpan(span);
  });
  const length = element("small", {}, clock(own.at(-1).end - own[0].start));
  return element("div", { className: "timeline" }, name, element("div", { className: "spans" }, ...spans), length);
});

function refreshSpan(span) {
  const reason = reasonOf(span.clip);
  return Object.assign(span, { className: colourOf(reason), title: `${clock(span.clip.start, 1)} to ${clock(span.clip.end, 1)}: ${reason || "kept"}` });
}

function showVideo(video, clip) {
  form.reset();
  videoMenu.replaceChildren(new Option("All videos", ""), new Option(videos[video].id, video, false, true));
  search();
  while (clip && wall.drawn.children.length <= wall.items.indexOf(clip)) wall.drawMore();
  if (!clip) return wall.section.scrollIntoView();
  const card = wall.drawn.children[wall.items.indexOf(clip)];
  card.focus({ preventScroll: true });
  card.scrollIntoView({ block: "center" });
}

// A clip matches if it has all the words, in any letter case. One that lacks a score is outside any range of it.
function search() {
  const wanted = plain(words.value).split(/\s+/).filter(Boolean);
  const tests = [STATUSES.get(statusMenu.value)];
  videoMenu.hidden = !videoMenu.value;
  if (videoMenu.value) tests.push((clip) => clip.video === Number(videoMenu.value));
  for (const { dataset, children: [least, most] } of form.querySelectorAll("[data-score]")) {
    if (least.value) tests.push((clip) => clip.numbers[dataset.score] >= least.valueAsNumber);
    if (most.value) tests.push((clip) => clip.numbers[dataset.score] <= most.valueAsNumber);
  }
  if (wanted.length) {
    tests.push((clip) => {
      const text = plain([clip.id, reasonOf(clip), clip.detail, ...captionsOf(clip).map((each) => each.text)].join(" "));
      return wanted.every((word) => text.includes(word));
    });
  }
  const found = clips.filter((clip) => tests.every((test) => test(clip)));
  if (order.value) {
    const [sign, score] = [order.value[0] === "-" ? -1 : 1, order.value.slice(1)];
    const rank = (clip) => (clip.numbers[score] === undefined ? Number.MAX_VALUE : sign * clip.numbers[score]);
    found.sort((one, other) => rank(one) - rank(other));
  }
  wall.show(found, clips.length);
}

// A card that no longer matches stays until the next search, so that a slip can be seen and taken back.
function changed() {
  undo.hidden = true;
  remember();
  document.querySelectorAll("article").forEach(refreshCard);
  document.querySelectorAll(".spans i").forEach(refreshSpan);
  document.querySelector("#saved").hidden = true;
  summarise();
}

function summarise() {
  const length = (some) => clock(some.reduce((sum, clip) => sum + (clip.numbers.seconds ?? 0), 0));
  const [kept, rejected] = [clips.filter((clip) => !reasonOf(clip)), clips.filter(reasonOf)];
  const own = Object.keys(changes).length;
  const tiles = [
    [kept.length, `${length(kept)} in all`],
    [rejected.length, `${length(rejected)} in all`],
    [kept.filter(lacksCaption).length, "of those kept"],
    [own, own ? "not yet in the manifest" : ""],
  ];
  document.querySelectorAll(".tile").forEach((tile, place) => {
    tile.querySelector("strong").textContent = tiles[place][0].toLocaleString("en");
    tile.querySelector("small").textContent = tiles[place][1];
  });
  const present = new Set(clips.map(reasonOf));
  const swatch = (reason) => element("span", {}, element("b", { className: `swatch ${colourOf(reason)}` }), reason || "kept");
  document.querySelector(".legend").replaceChildren(...["", ...reasons].filter((reason) => present.has(reason)).map(swatch));
  document.querySelector("#save").disabled = own === 0;
}

function decideAll(rejected) {
  const turned = wall.items.filter((clip) => clip.readable && Boolean(reasonOf(clip)) !== rejected);
  const turn = (value) => {
    turned.forEach((clip) => decide(clip, "rejected", value));
    changed();
  };
  turn(rejected);
  Object.assign(undo, { hidden: turned.length === 0, onclick: () => turn(!rejected) });
}

statusMenu.append(...[...STATUSES.keys()].map((name) => new Option(name)));
for (const { dataset, children } of form.querySelectorAll("[data-score]")) {
  const values = Float64Array.from(clips.flatMap((clip) => clip.numbers[dataset.score] ?? [])).sort();
  if (values.length) [children[0].placeholder, children[1].placeholder] = [values[0], values.at(-1)].map(figure);
}
form.addEventListener("input", search);
form.addEventListener("submit", (event) => event.preventDefault());
rejectAll.addEventListener("click", () => decideAll(true));
restoreAll.addEventListener("click", () => decideAll(false));
document.querySelector("#save").addEventListener("click", () => {
  save();
  document.querySelector("#saved").hidden = false;
});

const byId = new Map(clips.map((clip) => [clip.id, clip]));
const copiesOf = Map.groupBy(clips.filter((clip) => byId.has(clip.copyOf)), (clip) => byId.get(clip.copyOf));
recall().then(() => {
  timelines.show([...Map.groupBy(clips.filter((clip) => clip.end !== null), (clip) => clip.video).values()]);
  copies.show([...copiesOf].map(([best, others]) => [best, ...others]));
  search();
  summarise();
});
