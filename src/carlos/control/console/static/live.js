// The pages work without this. It keeps the verdict current, and asks before a removal or rollback.
for (const part of document.querySelectorAll("[data-live]")) {
  let shown = "";
  setInterval(async () => {
    if (document.hidden) return;
    const response = await fetch(part.dataset.live).catch(() => null);
    part.classList.toggle("stale", !response?.ok);
    const html = response?.ok ? await response.text() : shown;
    if (html !== shown) part.innerHTML = shown = html;
  }, 2000);
}

document.addEventListener("submit", (event) => {
  const question = event.submitter?.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
});
