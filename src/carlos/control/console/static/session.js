// Leads from an address of an earlier session to the same page in the present one.
// Local storage belongs to one port, so unlike a cookie it is out of hosted apps' reach.
const RETURNS_WITHIN = 15 * 60 * 1000;
const base = document.body.dataset.base;
const signedOut = document.getElementById("signed-out")?.dataset;

if (base) {
  const wanted = JSON.parse(localStorage.getItem("wanted"));
  const isNew = localStorage.getItem("base") !== base;
  localStorage.removeItem("wanted");
  localStorage.setItem("base", base);
  if (isNew && wanted?.page && Date.now() - wanted.at < RETURNS_WITHIN) location.replace(`${base}/${wanted.page}`);
} else if (signedOut) {
  const known = localStorage.getItem("base");
  const isOver = !known || location.pathname.startsWith(`${known}/`);
  if (!isOver && signedOut.method === "GET") {
    location.replace(`${known}/${signedOut.page}${location.hash}`);
  } else {
    if (isOver) localStorage.removeItem("base");
    localStorage.setItem("wanted", JSON.stringify({ page: signedOut.page, at: Date.now() }));
    addEventListener("storage", (event) => {
      if (event.key === "base" && event.newValue) location.replace(`${event.newValue}/${signedOut.page}`);
    });
  }
}
