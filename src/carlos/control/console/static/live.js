// Keeps the parts of a page that have data-live current, by fetching the page again.
const EVERY = 2000;
const REST = 10; // times as long as a refresh took, so that a busy box is asked less often

// Changes only what differs, so that the focus and scroll positions stay.
function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeName !== fresh.nodeName) return old.replaceWith(fresh);
  if (!old.attributes) return void (old.data = fresh.data);
  for (const { name } of [...old.attributes]) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) old.setAttribute(name, value);
  const olds = [...old.childNodes], news = [...fresh.childNodes];
  news.forEach((child, at) => (at < olds.length ? patch(olds[at], child) : old.append(child)));
  olds.slice(news.length).forEach((child) => child.remove());
}

function isBeingRead(part) {
  const selection = getSelection();
  return part.scrollTop < -1 || (!selection.isCollapsed && selection.containsNode(part, true));
}

function sayStale(words, link, address) {
  const note = document.getElementById("stale");
  note.hidden = !words;
  if (note.textContent !== `${words} ${link}`) {
    note.replaceChildren(`${words} `, Object.assign(document.createElement("a"), { text: link, href: address }));
  }
  document.body.classList.toggle("stale", Boolean(words));
}

async function refresh() {
  const here = location.pathname + location.search;
  let response, page;
  try {
    response = await fetch(here, { headers: { "X-Carlos-Refresh": "1" }, signal: AbortSignal.timeout(30_000) });
    page = new DOMParser().parseFromString(await response.text(), "text/html");
  } catch {}
  if (page?.body.dataset.base === undefined) return sayStale("The box is not answering.", "Try again", here);
  if (response.status === 401) return sayStale("Your session has ended.", "Sign in again", here);
  if (!response.ok) {
    return sayStale(page.querySelector("h1").textContent, "Back to the overview", `${document.body.dataset.base}/`);
  }
  sayStale("");
  for (const part of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(part.id);
    if (fresh && !isBeingRead(part) && !part.querySelector("[aria-busy]")) patch(part, fresh);
  }
  dispatchEvent(new Event("refreshed"));
}

async function keepRefreshing() {
  const began = performance.now();
  if (!document.hidden) await refresh();
  setTimeout(keepRefreshing, Math.min(Math.max(EVERY, REST * (performance.now() - began)), 10_000));
}

if (document.querySelector("body:not([data-still]) [data-live]")) setTimeout(keepRefreshing, EVERY);
