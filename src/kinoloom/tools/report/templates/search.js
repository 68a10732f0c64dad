// Every clip is searched, but only a page of them is drawn. A match has all the words, in any letter case.
const PAGE = 100;
const section = document.querySelector("#clips");
const [box, status] = document.querySelector(".search").children;
const [list, more] = [section.querySelector(".list"), section.querySelector("button")];
const plain = (text) => text.normalize().toLowerCase();
const clips = JSON.parse(section.querySelector("script").textContent).map(([id, fault, text, facts]) => ({
  fields: [id, fault, text, facts],
  status: fault ? "rejected" : "used",
  words: plain(`${id} ${fault} ${text} ${facts}`),
}));
const previews = [...document.querySelectorAll("#previews article")];
let found = clips;

function drawMore() {
  for (const { fields } of found.slice(list.children.length, list.children.length + PAGE)) {
    const row = section.querySelector("template").content.cloneNode(true);
    row.querySelectorAll("code, .tag, p, small").forEach((part, place) => (part.textContent = fields[place]));
    list.append(row);
  }
  list.hidden = found.length === 0;
  more.hidden = list.children.length === found.length;
}

function search() {
  const wanted = plain(box.value).split(/\s+/);
  const matches = (words, own) => ["all", own].includes(status.value) && wanted.every((word) => words.includes(word));
  found = clips.filter((clip) => matches(clip.words, clip.status));
  for (const preview of previews) preview.hidden = !matches(plain(preview.textContent), "used");
  document.querySelector("#previews")?.toggleAttribute("hidden", previews.every((preview) => preview.hidden));
  const [some, all] = [found.length, clips.length].map((number) => number.toLocaleString("en"));
  section.querySelector("[role=status]").textContent = some === all ? all : `${some} of ${all}`;
  list.replaceChildren();
  drawMore();
}

box.addEventListener("input", search);
status.addEventListener("change", search);
more.addEventListener("click", drawMore);
search();
