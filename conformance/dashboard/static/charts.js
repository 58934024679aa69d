// A backend's charts. Names from result files reach the page only as text.
"use strict";

const { backend, machines } = JSON.parse(document.getElementById("data").textContent);
const element = (id) => document.getElementById(id);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
const figure = (value) => (value == null ? "" : value.toLocaleString("en", { maximumSignificantDigits: 3 }));
const unique = (values) => [...new Set(values)];

// Told apart by marker as well as by colour. A peer keeps its look in every chart.
const LOOKS = [["#e08a00", "rect"], ["#009e73", "triangle"], ["#cc66a8", "rectRot"], ["#d5500f", "rectRounded"]];
const SCENARIOS = machines.flatMap((m) => m.scenarios);
const PEERS = unique([
  ...SCENARIOS.flatMap((s) => s.points).flatMap((p) => p.peers.map((q) => q.who)),
  ...SCENARIOS.flatMap((s) => Object.values(s.trend).flat()).flatMap(([, , peers]) => Object.keys(peers)),
]);
const lookOf = (who) => LOOKS[PEERS.indexOf(who) % LOOKS.length];
const CHOICES = ["hardware", "title", "inputs", "batch"];

function line(label, data, look, more = {}) {
  const [shade, pointStyle] = look;
  const measured = data.filter((point) => point.y != null);
  const pointRadius = measured.length > 60 ? 0 : 4;
  return { label, data: measured, borderColor: shade, backgroundColor: shade, borderWidth: 2, pointStyle, pointRadius, ...more };
}

function byBatch(points, key) {
  const along = (pick) => points.map((point) => ({ x: point.batch, y: pick(point)?.[key] }));
  const provider = points[0].ours.who;
  return [
    line(provider === backend ? backend : `${backend} (by ${provider})`, along((p) => p.ours), [colour("--ours"), "circle"], { borderWidth: 3 }),
    ...PEERS.map((who) => line(who, along((p) => p.peers.find((q) => q.who === who)), lookOf(who))),
    line("floor", along((p) => p.floor), [colour("--quiet"), "crossRot"], { borderDash: [5, 4] }),
  ];
}

function draw(id, lines, scales, unit, heading) {
  const datasets = lines.filter((dataset) => dataset.data.length);
  Chart.getChart(id)?.destroy();
  element(id).hidden = !datasets.length;
  if (!datasets.length) return false;
  const shorten = (text) => (text.length > 28 ? `${text.slice(0, 27)}…` : text);
  const generateLabels = (chart) =>
    Chart.defaults.plugins.legend.labels.generateLabels(chart).map((item) => ({ ...item, text: shorten(item.text) }));
  new Chart(id, {
    type: "line",
    data: { datasets },
    options: {
      animation: false,
      maintainAspectRatio: false,
      interaction: { mode: "nearest", axis: "x", intersect: false },
      scales,
      plugins: {
        legend: { position: "bottom", labels: { usePointStyle: true, boxHeight: 8, generateLabels } },
        tooltip: {
          callbacks: {
            title: (items) => heading(items[0].parsed.x),
            label: (item) => `${shorten(item.dataset.label)}: ${figure(item.parsed.y)}${unit}`,
          },
        },
      },
    },
  });
  return true;
}

const titled = (text) => ({ display: true, text });

function batchAxis(points) {
  const batches = points.map((point) => point.batch);
  return {
    type: "logarithmic",
    title: titled("Batch"),
    min: batches[0] / 1.2,
    max: batches.at(-1) * 1.2,
    afterBuildTicks: (axis) => (axis.ticks = batches.map((value) => ({ value }))),
    ticks: { callback: (value) => value.toLocaleString("en") },
  };
}

function timeAxis(lines) {
  const times = lines.flatMap((dataset) => dataset.data.map((point) => point.y));
  const [low, high] = [Math.floor(Math.log10(Math.min(...times))), Math.floor(Math.log10(Math.max(...times))) + 1];
  return {
    type: "logarithmic",
    title: titled("µs"),
    min: 10 ** low,
    max: 10 ** high,
    afterBuildTicks: (axis) => (axis.ticks = Array.from({ length: high - low + 1 }, (_, i) => ({ value: 10 ** (low + i) }))),
    ticks: { callback: figure },
  };
}

function drawTrend(machine, trend) {
  const runs = trend.map(([run]) => machine.runs[run]);
  const along = (pick) => trend.map((entry, x) => ({ x, y: pick(entry) }));
  const x = { type: "linear", min: -0.5, max: runs.length - 0.5, grid: { display: false } };
  const stride = Math.ceil(runs.length / 12);
  x.afterBuildTicks = (axis) => (axis.ticks = runs.map((_, value) => ({ value })).filter(({ value }) => value % stride === 0));
  x.ticks = { maxRotation: 0, autoSkipPadding: 16, callback: (value) => runs[value]?.tick };
  const ours = line(backend, along(([, mean]) => mean), [colour("--ours"), "circle"], { borderWidth: 3 });
  const best = trend.map(([, , peers]) => Object.keys(peers).sort((a, b) => peers[a] - peers[b])[0]);
  // A peer can be many times slower, so the peers get a band of their own. On a shared scale, our line would be flat.
  const peers = unique(best.filter((who) => who != null)).map((who) =>
    line(who, along(([, , means]) => means[who]), lookOf(who), { yAxisID: "peer" }),
  );
  const band = { type: "linear", position: "left", stack: "bands", beginAtZero: true, grace: "10%", offset: true };
  const y = { ...band, stackWeight: 2, weight: 1, title: titled("Ours, µs"), border: { color: colour("--ours"), width: 2 } };
  const peer = { ...band, title: titled("Best peer, µs"), ticks: { maxTicksLimit: 3 } };
  draw("trend", [ours, ...peers], peers.length ? { x, y, peer } : { x, y }, " µs", (value) => runs[value].label);
  element("trend-note").textContent =
    `${runs.length.toLocaleString("en")} run${runs.length === 1 ? "" : "s"} on ${machine.hardware}, oldest first.` +
    (peers.length ? " Our times and the best peer's each have their own scale." : "");
}

function fillTable(points) {
  const body = element("figures").tBodies[0];
  const headings = [...element("figures").tHead.rows[0].cells].map((cell) => cell.textContent);
  body.replaceChildren();
  for (const point of points) {
    const floor = point.floor.mean == null ? [] : [{ who: "floor", route: "one bare read", ...point.floor }];
    for (const timing of [point.ours, ...point.peers, ...floor]) {
      const [row, ours] = [body.insertRow(), timing === point.ours];
      const mebibytes = timing.memory && timing.memory / 2 ** 20;
      const peak = mebibytes > 0 && mebibytes < 0.001 ? "< 0.001" : figure(mebibytes);
      const figures = [...[timing.mean, timing.p99, timing.host].map(figure), peak];
      row.className = ours ? "ours" : "";
      const quicker = ours ? point.peers.filter((peer) => peer.mean != null && peer.mean < timing.mean) : [];
      const loss = quicker.length ? `▼ slower than ${quicker.map((peer) => peer.who).join(", ")}` : "";
      const remark = timing.problem ?? [timing.route, loss].filter(Boolean).join(" ");
      [point.batch, timing.who, ...figures, remark].forEach((text, column) => {
        const cell = row.insertCell();
        cell.textContent = text;
        cell.dataset.label = headings[column];
      });
      row.lastChild.className = loss ? "loss" : "";
    }
  }
}

// Fills a menu, keeps the wanted entry if it is still there, and returns the choice.
function offer(id, values, wanted, fallback = values[0]) {
  const choice = values.includes(wanted.get(id)) ? wanted.get(id) : fallback;
  element(id).replaceChildren(...values.map((value) => new Option(value, value, false, value === choice)));
  return choice;
}

const address = () => new URLSearchParams(location.hash.slice(1));
const chosen = () => new URLSearchParams(CHOICES.map((id) => [id, element(id).value]).filter(([, value]) => value));

function show(wanted) {
  Chart.defaults.color = colour("--quiet");
  Chart.defaults.borderColor = colour("--line");
  Chart.defaults.font.family = "system-ui, sans-serif";

  const hardware = offer("hardware", machines.map((m) => m.hardware), wanted);
  const machine = machines.find((m) => m.hardware === hardware);
  const titles = unique(machine.scenarios.map((s) => s.title));
  const title = offer("title", titles, wanted, titles.find((t) => t === "sample: top-k-top-p"));
  const scenarios = machine.scenarios.filter((s) => s.title === title);
  const inputs = offer("inputs", scenarios.map((s) => s.inputs), wanted);
  const { points, trend, run, older } = scenarios.find((s) => s.inputs === inputs);
  const batches = Object.keys(trend);
  const batch = offer("batch", batches, wanted, batches.includes("32") ? "32" : batches.at(-1));

  const [times, heading] = [byBatch(points, "mean"), (value) => `Batch ${value}`];
  draw("latency", times, { x: batchAxis(points), y: timeAxis(times) }, " µs", heading);
  const shareAxis = { beginAtZero: true, suggestedMax: 100, ticks: { callback: (value) => `${value}%` } };
  element("no-bandwidth").hidden = draw("bandwidth", byBatch(points, "share"), { x: batchAxis(points), y: shareAxis }, "%", heading);
  drawTrend(machine, trend[batch] ?? []);
  fillTable(points);
  const absent = CHOICES.filter((id) => wanted.has(id) && wanted.get(id) !== element(id).value);
  element("no-such-case").hidden = !absent.length;
  element("no-such-case").textContent =
    `These results have nothing for ${absent.map((id) => `“${wanted.get(id)}”`).join(" with ")}, which the address asks for. ` +
    `The charts show ${absent.map((id) => `“${element(id).value || "no timed batch"}”`).join(" with ")} instead.`;
  element("run").textContent = `${title} · ${inputs} · ${hardware} · ${older ? "Older run" : "Run"} of ${run}`;
  element("run").classList.toggle("caveat", older);
}

// The choices live in the address, so that a view can be linked to and Back undoes a change.
for (const id of CHOICES) {
  element(id).addEventListener("change", () => {
    show(chosen()); // The other menus may have to follow, and the address must name a case that exists.
    location.hash = chosen();
  });
}
// A cell's link changes only the address. Scroll once it has, so that Back returns to the cell.
addEventListener("click", (event) => {
  if (event.target.closest("a.timing") && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    setTimeout(() => element("controls").scrollIntoView());
  }
});
// A link to a section keeps the choices in the address, so that the chart survives it, and a reload too.
for (const link of document.querySelectorAll(".sections a")) {
  const section = link.hash.slice(1);
  link.addEventListener("click", () => {
    link.hash = `${chosen()}&section=${section}`;
    if (link.hash === location.hash) element(section).scrollIntoView(); // No change of address will do it.
  });
}

function follow() {
  show(address());
  element(address().get("section"))?.scrollIntoView();
}

addEventListener("hashchange", follow);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => show(address()));
follow();
