// A clip's card. Its preview is a span of its video's, which is loaded only while the card is near the screen.
const element = (tag, properties = {}, ...children) => {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
};
const figure = (number) => number.toLocaleString("en", number < 1000 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 });

function clock(seconds, decimals = 0) {
  const whole = Number(seconds.toFixed(decimals));
  const [hours, minutes] = [Math.floor(whole / 3600), Math.floor(whole / 60) % 60];
  const rest = (whole % 60).toFixed(decimals).padStart(decimals ? 3 + decimals : 2, "0");
  return hours ? `${hours}:${String(minutes).padStart(2, "0")}:${rest}` : `${minutes}:${rest}`;
}

const playing = new Set();
const nearScreen = new IntersectionObserver(
  (entries) => entries.forEach(({ target, isIntersecting }) => (isIntersecting ? startPreview : stopPreview)(target)),
  { rootMargin: "200px" },
);

// Plays the first of `video.spans`. A clip has several where its video was decoded in pieces.
function startPreview(video) {
  const [{ url, from, moves }] = video.spans;
  if (video.readyState && video.spans.length === 1) video.currentTime = from;
  else {
    video.style.opacity = from ? 0 : 1; // the file's first frame, which is another clip's, shows until the seek ends
    video.onseeked = () => requestAnimationFrame(() => (video.style.opacity = 1));
    video.src = `${url}#t=${from}`;
  }
  if (!moves) return;
  playing.add(video);
  video.play().catch(() => {}); // scrolling may overtake it
}

function stopPreview(video) {
  playing.delete(video);
  if (!video.isConnected) nearScreen.unobserve(video);
  if (!video.src) return;
  video.removeAttribute("src");
  video.load();
}

// Checked at every refresh of the screen: `timeupdate` comes so seldom that the next shot would flash by.
(function loopPreviews() {
  for (const video of playing) {
    if (video.seeking || !(video.ended || video.currentTime >= video.spans[0].to)) continue;
    video.spans.push(video.spans.shift());
    startPreview(video);
  }
  requestAnimationFrame(loopPreviews);
})();

function showPreview(card, clip) {
  const [video, absent] = card.querySelector(".screen").children;
  const { size } = videos[clip.video];
  absent.hidden = clip.preview.length > 0;
  if (!absent.hidden) return video.remove();
  video.spans = clip.preview.map(([url, first, last]) => ({
    url,
    from: first && (first + 0.1) / data.fps,
    to: (last + 0.6) / data.fps,
    moves: last > first || clip.preview.length > 1,
  }));
  video.ariaLabel = clip.id;
  if (clip.crop) video.style.objectViewBox = `xywh(${clip.crop.map((side, n) => `${(100 * side) / size[n % 2]}%`).join(" ")})`;
  nearScreen.observe(video);
}

function captionBoxes(clip, changed) {
  const captions = captionsOf(clip).length ? captionsOf(clip) : [{ text: "" }];
  return captions.map(({ text, style }, place) => {
    const box = element("textarea", { value: text, placeholder: "No caption", ariaLabel: `${style ?? ""} caption`.trim() });
    box.addEventListener("input", () => {
      const now = captionsOf(clip).length ? captionsOf(clip) : captions;
      const edited = now.with(place, { ...now[place], text: box.value });
      decide(clip, "caption", clip.captions.length || box.value ? edited : []);
      changed();
    });
    return element("label", {}, style ?? "", box);
  });
}

// `changed` is called after each decision.
function cardOf(clip, changed) {
  const card = document.querySelector("#card").content.firstElementChild.cloneNode(true);
  const { file, size } = videos[clip.video];
  const span = clip.end === null ? "" : `#t=${clip.start},${clip.end}`;
  Object.assign(card, { clip, tabIndex: -1 });
  showPreview(card, clip);
  card.querySelector("code").textContent = clip.id;
  if (file) Object.assign(card.querySelector("a"), { href: file + span, target: "_blank" });
  const facts = [
    clip.end !== null && `${figure(clip.numbers.seconds)} s from ${clock(clip.start, 1)}`,
    size[0] && (clip.crop ? `cropped to ${clip.crop.slice(2).join("×")}` : size.join("×")),
  ];
  card.querySelector(".facts").append(facts.filter(Boolean).join(", "));
  for (const [name, url] of Object.entries(clip.files)) {
    card.querySelector(".facts").append(" ", element("a", { className: "tag", href: url + span, target: "_blank" }, name));
  }
  for (const [name, value] of Object.entries(clip.scores)) {
    card.querySelector("dl").append(element("dt", {}, name.replace("_", " ")), element("dd", {}, figure(value)));
  }
  const button = card.querySelector("footer button");
  button.hidden = !clip.readable;
  if (clip.readable) card.querySelector(".captions").append(...captionBoxes(clip, changed));
  button.addEventListener("click", () => {
    decide(clip, "rejected", !reasonOf(clip));
    changed();
  });
  return refreshCard(card);
}

function refreshCard(card) {
  const { clip } = card;
  const [reason, captions] = [reasonOf(clip), captionsOf(clip)];
  const [tag, detail] = card.querySelector(".why").children;
  card.classList.toggle("rejected", Boolean(reason));
  tag.textContent = reason;
  detail.textContent = [reason && clip.detail, ...clip.faults].filter(Boolean).join(" ");
  card.querySelectorAll("textarea").forEach((box, place) => {
    if (box !== document.activeElement) box.value = captions[place]?.text ?? "";
  });
  const author = changes[clip.place]?.caption || !clip.captioner ? "Your caption" : `Caption by ${clip.captioner}`;
  card.querySelector("footer small").textContent = captionCell(captions).length ? author : "";
  card.querySelector("footer button").textContent = reason ? "Restore" : "Reject";
  return card;
}

