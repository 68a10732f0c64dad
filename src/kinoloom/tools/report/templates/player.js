// The videos of one gallery play in step: they start together, and wait for the longest before they start again.
// Only those near the screen are loaded and played.
class Player {
  constructor(root) {
    this.near = new Set();
    this.offered = new Set();
    this.playing = true;
    this.restarting = false;
    [this.button, this.slider, this.speed] = root.querySelector(".controls").children;
    this.button.addEventListener("click", () => this.setPlaying(!this.playing));
    this.slider.addEventListener("input", () => {
      this.setPlaying(false, this.slider.value * this.duration);
    });
    this.speed.addEventListener("change", () => this.near.forEach((video) => (video.playbackRate = this.speed.value)));

    const observer = new IntersectionObserver((entries) => entries.forEach((entry) => this.notice(entry)), {
      rootMargin: "200px",
      scrollMargin: "100px",
    });
    for (const video of root.querySelectorAll("video")) {
      root.querySelector(".controls").hidden = video.controls = false;
      video.addEventListener("loadeddata", () => this.join(video), { once: true });
      video.addEventListener("timeupdate", () => this.keepUp(video));
      for (const event of ["ended", "error"]) video.addEventListener(event, () => this.loop());
      observer.observe(video);
    }
  }

  get loaded() {
    return [...this.near].filter((video) => video.readyState > 0 && !video.error);
  }

  get duration() {
    return Math.max(0, ...this.loaded.map((video) => video.duration));
  }

  get time() {
    if (!this.playing) return this.slider.value * this.duration;
    return Math.max(0, ...this.loaded.filter((video) => !video.paused).map((video) => video.currentTime));
  }

  notice({ target: video, isIntersecting }) {
    if (isIntersecting) {
      this.near.add(video);
      video.preload = "auto";
      if (video.readyState > 0) this.join(video);
    } else {
      this.near.delete(video);
      video.pause();
      this.loop();
    }
  }

  join(video) {
    if (!this.near.has(video)) return;
    const time = this.time;
    video.currentTime = Math.min(time, video.duration);
    if (this.playing && !this.restarting && time < video.duration) this.play(video);
  }

  // One that has fallen behind runs a little faster until it has caught up. Seeking would make it stutter.
  keepUp(video) {
    if (video.paused) return;
    if (!this.offered.has(video) && hasSound(video)) this.offerSound(video);
    const behind = this.time - video.currentTime;
    video.playbackRate = this.speed.value * (behind > 0.02 && video.muted ? 1 + Math.min(2 * behind, 1) : 1);
    this.slider.value = this.time / this.duration || 0;
  }

  // A browser plays no sound before a click, and a wall of tracks would be noise. So one video at a time is heard.
  offerSound(video) {
    this.offered.add(video);
    const button = Object.assign(document.createElement("button"), { type: "button", className: "listen" });
    const label = () => (button.textContent = video.muted ? "Listen" : "Mute");
    button.addEventListener("click", (event) => {
      event.preventDefault();
      const wasMuted = video.muted;
      document.querySelectorAll("video").forEach((each) => (each.muted = each !== video || !wasMuted));
    });
    video.addEventListener("volumechange", label);
    label();
    video.after(button);
  }

  play(video) {
    video.playbackRate = this.speed.value;
    video.play().catch(() => {}); // a pause may overtake it
  }

  seek(time) {
    const seeks = this.loaded.map((video) => {
      video.currentTime = Math.min(time, video.duration);
      return new Promise((done) => ["seeked", "error"].forEach((name) => video.addEventListener(name, done, { once: true })));
    });
    return Promise.all(seeks);
  }

  async loop() {
    if (!this.playing || this.restarting || this.loaded.some((video) => !video.paused && !video.ended)) return;
    await this.playFrom(0);
  }

  async playFrom(time) {
    this.restarting = true;
    await this.seek(time);
    this.restarting = false;
    if (this.playing) this.loaded.filter((video) => time < video.duration).forEach((video) => this.play(video));
  }

  setPlaying(playing, time = this.time) {
    this.playing = playing;
    this.button.textContent = playing ? "Pause" : "Play";
    if (playing) return this.playFrom(time < this.duration ? time : 0);
    this.near.forEach((video) => video.pause());
    this.slider.value = time / this.duration || 0;
    this.seek(time);
  }
}

// Each browser has its own way to tell.
function hasSound(video) {
  return video.mozHasAudio || video.webkitAudioDecodedByteCount > 0 || video.audioTracks?.length > 0;
}

document.querySelectorAll(".player").forEach((root) => new Player(root));

// A small picture is scaled up with its pixels sharp: blur would hide what the model really sees.
for (const name of ["load", "loadedmetadata"]) {
  const sharpen = ({ target }) => target.classList?.toggle("small", (target.videoWidth ?? target.naturalWidth) <= 128);
  document.addEventListener(name, sharpen, true);
}
document.querySelectorAll("img").forEach((image) => image.classList.toggle("small", image.naturalWidth <= 128));
