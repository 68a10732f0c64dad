// A chart's legend reads out the values under the pointer, and otherwise the last ones.
for (const chart of document.querySelectorAll(".chart")) {
  const svg = chart.querySelector("svg");
  const lines = [...chart.querySelectorAll("[data-readings]")].map((entry) => ({
    value: entry.querySelector("b"),
    readings: JSON.parse(entry.dataset.readings),
  }));
  const read = (percent, pointing) => {
    const nearest = (points) => points.reduce((a, b) => (Math.abs(a[0] - percent) < Math.abs(b[0] - percent) ? a : b));
    const points = lines.map((line) => nearest(line.readings));
    lines.forEach((line, place) => (line.value.textContent = points[place][2]));
    const [across, step] = nearest(points);
    chart.querySelector(".cursor").setAttribute("d", pointing ? `M${across},0v100` : "");
    chart.querySelector("output").textContent = pointing ? `step ${step}` : "";
  };
  svg.addEventListener("pointermove", (event) => {
    const frame = svg.getBoundingClientRect();
    read((100 * (event.clientX - frame.left)) / frame.width, true);
  });
  svg.addEventListener("pointerleave", () => read(100, false));
}
