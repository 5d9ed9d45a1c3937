// The forms work without this. It asks before a large change, and picks a moment on the timeline.
document.addEventListener("submit", (event) => {
  const form = event.target, button = event.submitter;
  const question = button?.dataset.confirm?.replace("{at}", () => form.elements.at.value);
  if (form.ariaBusy || (question && !confirm(question))) return event.preventDefault();
  if ((button?.formMethod || form.method) === "post") form.ariaBusy = "true";
});

// A page that Back brings out of the browser's memory is as it was left.
addEventListener("pageshow", (event) => event.persisted && location.reload());

document.addEventListener("input", () => {
  const note = document.getElementById("forecast-is-old");
  if (note) [note.hidden, document.getElementById("forecast").hidden] = [false, true];
});

const timeline = document.getElementById("timeline"), moment = document.getElementById("moment");
if (timeline && moment) {
  const marker = Object.assign(document.createElement("div"), { id: "marker", hidden: true });
  timeline.before(marker);
  const period = () => [timeline.dataset.start * 1000, (timeline.dataset.end - timeline.dataset.start) * 1000];
  const mark = () => {
    const [start, length] = period();
    const share = moment.value.includes(":") ? (Date.parse(moment.value) - start) / length : NaN;
    marker.hidden = !(share >= 0 && share <= 1);
    marker.style.marginLeft = `${100 * share}%`;
  };
  timeline.addEventListener("click", (event) => {
    const { left, width } = timeline.getBoundingClientRect(), [start, length] = period();
    moment.value = new Date(start + (length * (event.clientX - left)) / width).toISOString().replace(/\.\d+/, "");
    mark();
  });
  moment.addEventListener("input", mark);
  addEventListener("refreshed", mark);
}
