// What the user has changed on this page. The browser keeps it until `curate` writes the page anew.
const data = JSON.parse(document.querySelector("#data").textContent);
const { clips, videos } = data;
const STORAGE = `${location.pathname} ${data.edition}`;

// By a clip's place: its `rejected` and its `caption`, each as {value, at} once it has been set.
let changes = {};
let unsaved = false;
let database;

// Not localStorage: Chromium now and then gives an empty one to a file that reads it while loading.
async function recall() {
  const answer = (request) => new Promise((onsuccess, onerror) => Object.assign(request, { onsuccess, onerror })).then(() => request.result);
  try {
    const opening = indexedDB.open("kinoloom");
    opening.onupgradeneeded = () => opening.result.createObjectStore("changes");
    database = await answer(opening);
    changes = (await answer(database.transaction("changes").objectStore("changes").get(STORAGE))) ?? {};
  } catch {} // storage may be forbidden
}

function remember() {
  const writing = database?.transaction("changes", "readwrite");
  writing?.objectStore("changes").put(changes, STORAGE);
  writing?.commit(); // at once, as the page may be about to close
}

clips.forEach((clip, place) => {
  clip.place = place;
  clip.numbers = { seconds: clip.end === null ? undefined : clip.end - clip.start, ...clip.scores };
});

function reasonOf(clip) {
  const change = changes[clip.place]?.rejected;
  return change ? (change.value ? clip.rejected || data.byHand : "") : clip.rejected;
}

function captionsOf(clip) {
  return changes[clip.place]?.caption?.value ?? clip.captions;
}

// A change that is taken back is forgotten, unless a saved file holds it, which the next one must then overrule.
function decide(clip, field, value) {
  const own = (changes[clip.place] ??= {});
  const first = field === "rejected" ? Boolean(clip.rejected) : clip.captions;
  const saved = own[field]?.saved;
  if (JSON.stringify(value) === JSON.stringify(first) && !saved) delete own[field];
  else own[field] = { value, at: Date.now() / 1000, saved };
  if (Object.keys(own).length === 0) delete changes[clip.place];
  unsaved = true;
}

function captionCell(captions) {
  const written = captions.filter((each) => each.text.trim());
  return written.length > 1 || written[0]?.style ? written : (written[0]?.text ?? "");
}

// The file holds the earlier decisions too, so it may replace the one that is there.
function save() {
  const decisions = [...data.decisions];
  for (const [place, own] of Object.entries(changes)) {
    const { video, start, end } = clips[place];
    for (const [field, change] of Object.entries(own)) {
      const value = field === "caption" ? captionCell(change.value) : change.value;
      decisions.push({ video: videos[video].id, digest: videos[video].digest, start, end, [field]: value, at: change.at });
      change.saved = true;
    }
  }
  const file = new Blob([JSON.stringify({ format: data.format, decisions }, null, 1)], { type: "application/json" });
  Object.assign(document.createElement("a"), { href: URL.createObjectURL(file), download: "decisions.json" }).click();
  unsaved = false;
  remember();
}

addEventListener("beforeunload", (event) => unsaved && Object.keys(changes).length && event.preventDefault());

